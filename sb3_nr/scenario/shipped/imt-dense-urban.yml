# Dense Urban-eMBB of ITU-R M.2412, configuration A with channel model B: full buffers in the downlink of 57 cells.
# The array is that of TR 37.910's 32 x 4 results. A PRB loses 2 symbols to control, 2 to DMRS and 9 elements to the rest.
bandwidth_mhz: 10
numerology: 0
coreset_symbols: 2
re_per_prb: 111
cqi_period_slots: 5
layout:
  model: uma
  site_distance_m: 200
  min_distance_m: 10
  carrier_ghz: 4
  power_dbm: 41
  ue_noise_figure_db: 7
  high_loss_share: 0.2
  car_speed_kmh: 30
gnb_array: {rows: 8, columns: 8, polarizations: 2, port_rows: 2, port_columns: 8, row_spacing: 0.8}
ues:
  - name: phone
    count_per_cell: 10
    channel: {rx_antennas: 4, speed_kmh: 3}
    mcs_table: 2
    traffic: {pattern: full-buffer}
