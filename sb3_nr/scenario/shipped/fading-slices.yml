# A busy cell with fading, on which the main command plots its agent beside `edf` and `greedy`.
# Only those two read target_bler.
bandwidth_mhz: 20
window_ms: 1
numerology_switching: true
ues:
  - count: 8
    channel: {snr_db: 16, speed_kmh: 10}
    slices:
      - name: control
        rate_mbps: 2
        latency_ms: 2
        target_bler: 0.001
        traffic: {packet_bytes: 64, period_ms: 2}
      - name: embb
        rate_mbps: 8
        latency_ms: 20
        traffic: {rate_mbps: 4.6}
