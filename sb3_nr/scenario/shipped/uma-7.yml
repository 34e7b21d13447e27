# Seven urban sites of three sectors each, with ten video viewers per cell.
bandwidth_mhz: 20
numerology: 1
layout: {model: uma, sites: 7, carrier_ghz: 3.5}
ues:
  - name: phone
    count: 210
    channel: {speed_kmh: 3}
    slices:
      - {name: video, latency_ms: 50, traffic: {rate_mbps: 1, packet_bytes: 1400}}
