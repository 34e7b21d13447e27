# Scenario 1 of Table III in Boutiba, Bagaa and Ksentini's slicing paper: Poisson traffic in configuration 7.
# The paper gives no buffer limit, so the eMBB buffers are large enough to drop no packet.
bandwidth_mhz: 400
window_ms: 1
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 5
    mcs: 16
    slices:
      - name: embb  # 80 packets of 1.1 Mbit per second
        rate_mbps: 110
        latency_ms: 10
        traffic: {rate_mbps: 88, packet_bytes: 137500, buffer_bytes: 100000000}
      - name: urllc  # 800 packets of 1 kbit per second
        rate_mbps: 1
        latency_ms: 0.125
        traffic: {rate_mbps: 0.8, packet_bytes: 125}
