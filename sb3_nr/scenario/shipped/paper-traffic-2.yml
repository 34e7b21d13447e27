# Scenario 2 of Table III in Boutiba, Bagaa and Ksentini's slicing paper: Poisson traffic in configuration 6.
# The paper gives no buffer limit, so the eMBB buffers are large enough to drop no packet.
bandwidth_mhz: 100
window_ms: 3
numerologies: [0, 1, 2, 3]
numerology_switching: true
ues:
  - count: 6
    mcs: 26
    slices:
      - name: embb  # 80 packets of 0.4 Mbit per second
        rate_mbps: 40
        latency_ms: 10
        traffic: {rate_mbps: 32, packet_bytes: 50000, buffer_bytes: 100000000}
      - name: embb-2  # 800 packets of 2 kbit per second
        rate_mbps: 2
        latency_ms: 2
        traffic: {rate_mbps: 1.6, packet_bytes: 250}
      - name: urllc  # 800 packets of 50 bits per second
        rate_mbps: 0.7
        latency_ms: 1
        traffic: {rate_mbps: 0.04, packet_bytes: 6.25}
