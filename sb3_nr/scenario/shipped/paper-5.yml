# Configuration 5 of Table II in Boutiba, Bagaa and Ksentini's slicing paper.
bandwidth_mhz: 100
window_ms: 3
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 3
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 40, latency_ms: 10}
      - {name: embb-2, rate_mbps: 1, latency_ms: 2}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 1}
