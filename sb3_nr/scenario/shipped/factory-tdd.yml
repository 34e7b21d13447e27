# A TDD carrier with robots in a 5 ms control loop, uplink cameras, and best-effort tablets.
bandwidth_mhz: 100
numerology: 1
tdd: DDDSU
ues:
  - name: robot
    count: 40
    channel: {snr_db: 15}
    slices:
      - name: control
        latency_ms: 5
        reliability: 0.9999
        priority: 20
        traffic: {rate_mbps: 0.256, packet_bytes: 64, pattern: periodic}
  - name: camera
    count: 8
    channel: {snr_db: 15}
    slices:
      - {name: video, direction: up, latency_ms: 30, traffic: {rate_mbps: 2, pattern: xr, fps: 30}}
  - name: tablet
    count: 20
    channel: {snr_db: 12}
    slices:
      - {name: office, traffic: {pattern: full-buffer}}
