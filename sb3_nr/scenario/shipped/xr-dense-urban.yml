# The downlink video of TR 38.838, 30 Mbit/s within 10 ms, in 21 cells of Dense Urban. A cell has 44 dBm per 20 MHz.
bandwidth_mhz: 100
numerology: 1
tdd: DDDSU
layout: {model: uma, sites: 7, site_distance_m: 200, carrier_ghz: 4, power_dbm: 51, high_loss_share: 0.2}
gnb_array: {rows: 8, columns: 8, polarizations: 2, port_rows: 2, port_columns: 8, row_spacing: 0.8}
ues:
  - name: headset
    count_per_cell: 5
    channel: {rx_antennas: 4, speed_kmh: 3}
    mcs_table: 2
    slices:
      - {name: video, latency_ms: 10, traffic: {rate_mbps: 30, pattern: xr, fps: 60}}
