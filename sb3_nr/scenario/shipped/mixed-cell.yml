# Voice, video and web traffic on a 40 MHz carrier, with UEs from the cell centre to the cell edge.
bandwidth_mhz: 40
numerology: 1
ues:
  - name: call
    count: 20
    channel: {snr_db: 12}
    traffic: {rate_mbps: 0.064, packet_bytes: 160, pattern: periodic}
  - name: video
    count: 10
    channel: {snr_db: 18}
    traffic: {rate_mbps: 6, packet_bytes: 1400}
  - name: web
    count: 12
    channel: {snr_db: 14, doppler_hz: 30}
    traffic: {rate_mbps: 1.5, packet_bytes: 1500, pattern: bursty, on_ms: 20, off_ms: 80}
  - name: edge
    count: 4
    channel: {snr_db: 4}
    traffic: {rate_mbps: 1, packet_bytes: 900}
