# Indoor Hotspot-eMBB of ITU-R M.2412, configuration A with channel model B: full buffers under 12 ceiling arrays.
# The array is that of TR 37.910's 32 x 4 results. A PRB loses 2 symbols to control, 2 to DMRS and 9 elements to the rest.
bandwidth_mhz: 10
numerology: 0
coreset_symbols: 2
re_per_prb: 111
cqi_period_slots: 5
layout: {model: inh, sectors: 1, ue_height_m: 1.5, carrier_ghz: 4, power_dbm: 21, ue_noise_figure_db: 7}
gnb_array: {rows: 4, columns: 4, polarizations: 2, port_rows: 4, port_columns: 4}
ues:
  - name: laptop
    count_per_cell: 10
    channel: {rx_antennas: 4, speed_kmh: 3}
    mcs_table: 2
    traffic: {pattern: full-buffer}
