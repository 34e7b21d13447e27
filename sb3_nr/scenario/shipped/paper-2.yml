# Configuration 2 of Table II in Boutiba, Bagaa and Ksentini's slicing paper.
bandwidth_mhz: 20
window_ms: 3
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 10
    mcs: 26
    slices:
      - {name: embb, rate_mbps: 5, latency_ms: 10}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 1}
