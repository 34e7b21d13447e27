# 32 identical UEs that load a 20 MHz carrier almost to its capacity.
bandwidth_mhz: 20
numerology: 1
ues:
  - count: 32
    channel: {snr_db: 13}
    traffic: {rate_mbps: 1.25, packet_bytes: 900}
