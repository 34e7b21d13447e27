# The slicing paper's training cell at 400 MHz: the rates add up to 90% of the grid's capacity at MCS 16
# after its first 0.125 ms, in which all three UEs are scheduled for uRLLC.
bandwidth_mhz: 400
window_ms: 1
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 3
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 222.1, latency_ms: 10}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 0.125}
