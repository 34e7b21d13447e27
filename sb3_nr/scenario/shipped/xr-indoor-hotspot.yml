# The downlink video of TR 38.838, 30 Mbit/s within 10 ms, under 12 ceiling arrays. A cell has 24 dBm per 20 MHz.
bandwidth_mhz: 100
numerology: 1
tdd: DDDSU
layout: {model: inh, sectors: 1, ue_height_m: 1.5, carrier_ghz: 4, power_dbm: 31}
gnb_array: {rows: 4, columns: 4, polarizations: 2, port_rows: 4, port_columns: 4}
ues:
  - name: headset
    count_per_cell: 5
    channel: {rx_antennas: 4, speed_kmh: 3}
    mcs_table: 2
    slices:
      - {name: video, latency_ms: 10, traffic: {rate_mbps: 30, pattern: xr, fps: 60}}
