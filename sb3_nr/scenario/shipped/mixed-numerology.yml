# Robots with a 1 ms deadline at 60 kHz share a carrier with video and downloads at 15 kHz.
bandwidth_mhz: 40
numerology: 0
processing_capability: 2
ues:
  - name: robot
    count: 8
    numerology: 2
    channel: {snr_db: 15}
    slices:
      - name: control
        latency_ms: 1
        reliability: 0.999
        priority: 10
        traffic: {period_ms: 2, packet_bytes: 32}
  - name: display
    count: 4
    channel: {snr_db: 15}
    slices:
      - {name: video, latency_ms: 30, traffic: {rate_mbps: 4, pattern: xr, fps: 30}}
  - name: tablet
    count: 4
    channel: {snr_db: 15}
    slices:
      - {name: office, traffic: {pattern: full-buffer}}
