# Configuration 8 of Table II in Boutiba, Bagaa and Ksentini's slicing paper.
bandwidth_mhz: 400
window_ms: 1
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 20
    mcs: 26
    slices:
      - {name: embb, rate_mbps: 50, latency_ms: 10}
