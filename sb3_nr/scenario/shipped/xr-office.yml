# Headsets with the traffic of TR 38.838: 30 Mbit/s of video with a 10 ms delay budget, and a pose every 4 ms.
bandwidth_mhz: 100
numerology: 1
tdd: DDDSU
ues:
  - name: headset
    count: 5
    channel: {snr_db: 20, speed_kmh: 3}
    mcs_table: 2
    layers: 2
    slices:
      - {name: video, latency_ms: 10, traffic: {rate_mbps: 30, pattern: xr, fps: 60}}
      - name: pose
        direction: up
        latency_ms: 10
        configured_grant: true
        traffic: {rate_mbps: 0.2, packet_bytes: 100, pattern: periodic}
