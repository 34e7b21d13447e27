# Control, video and download slices share 40 MHz under quotas, as an O-RAN controller would set them.
bandwidth_mhz: 40
numerology: 1
quotas:
  control: {dedicated: 5, min: 20}
  video: {min: 40}
  downloads: {max: 50}
ues:
  - name: sensor
    count: 12
    channel: {snr_db: 14}
    slices:
      - {name: control, latency_ms: 4, reliability: 0.999, priority: 20, traffic: {rate_mbps: 0.4, packet_bytes: 100}}
  - name: screen
    count: 6
    channel: {snr_db: 16}
    slices:
      - {name: video, rate_mbps: 5, latency_ms: 20, traffic: {rate_mbps: 5, pattern: xr}}
  - name: laptop
    count: 6
    channel: {snr_db: 12}
    slices:
      - {name: downloads, traffic: {rate_mbps: 4, pattern: ftp}}
