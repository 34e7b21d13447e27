# Configuration 3 of Table II in Boutiba, Bagaa and Ksentini's slicing paper.
bandwidth_mhz: 40
window_ms: 1
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 10
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 5.5, latency_ms: 10}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 0.5}
