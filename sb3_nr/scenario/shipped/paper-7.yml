# Configuration 7 of Table II in Boutiba, Bagaa and Ksentini's slicing paper.
bandwidth_mhz: 400
window_ms: 1
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 5
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 110, latency_ms: 10}
      - {name: urllc, rate_mbps: 1, latency_ms: 0.125}
