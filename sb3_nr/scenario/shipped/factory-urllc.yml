# Robots that get 32 bytes every 2 ms within 1 ms, on mini-slots, and best-effort tablets.
bandwidth_mhz: 40
numerology: 1
pdcch_period_symbols: 2
ues:
  - name: robot
    count: 12
    channel: {snr_db: 15}
    slices:
      - name: control
        latency_ms: 1
        reliability: 0.99999
        priority: 10
        traffic: {period_ms: 2, packet_bytes: 32}
  - name: tablet
    count: 4
    channel: {snr_db: 15}
    slices:
      - {name: office, traffic: {pattern: full-buffer}}
