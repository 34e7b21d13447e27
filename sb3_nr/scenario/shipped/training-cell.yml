# The slicing paper's training cell at 20 MHz: the rates add up to 90% of the grid's capacity at MCS 16.
bandwidth_mhz: 20
window_ms: 3
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 3
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 12.4, latency_ms: 10}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 1}
