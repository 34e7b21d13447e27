# Machines with a control slice and a video slice, and a few tablets.
# A packet can wait one window to be planned and another for its slot, so the deadline is 2 ms.
bandwidth_mhz: 100
window_ms: 1
ues:
  - name: machine
    count: 20
    cqi: 12
    slices:
      - {name: control, rate_mbps: 2, latency_ms: 2}
      - {name: video, rate_mbps: 4, latency_ms: 20}
  - name: tablet
    count: 4
    cqi: 9
    slices:
      - {name: office, rate_mbps: 10, latency_ms: 50}
