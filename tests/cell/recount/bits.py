"""Checks that the decoded transport blocks account for all delivered data."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from recount.config import convert_to_ticks, get_direction, get_slot_ticks

# The shortest PDCP, RLC and MAC headers of a packet (TS 38.323 6.2.2, TS 38.322 6.2.2 and TS 38.321 6.1.2).
UM_HEADER_BYTES = 2 + 1 + 2
AM_HEADER_BYTES = 2 + 2 + 2
DEFAULT_BUFFER_BYTES = 1_000_000
MAX_RLC_TX_COUNT = 33


@dataclass
class DecodedBlock:
    latest_arrival: float  # of data that it can carry
    delivery_time: float
    free_bits: int


def check_delivery_times(run):
    """A packet is delivered when the receiver has decoded a block of its link."""
    delivery_times = {
        link: {block.delivery_time for block in blocks} for link, blocks in list_decoded_blocks(run).items()
    }
    for packet in run.packets.dropna(subset="delivered_ms").itertuples():
        assert not packet.dropped, f"a dropped packet is delivered: {packet}"
        link_times = delivery_times.get((packet.ue, packet.direction), ())
        assert convert_to_ticks(packet.delivered_ms) in link_times, f"no block is decoded at that time: {packet}"


def check_packet_bits(run):
    """Each delivered packet, with its headers, fits into blocks that were built after it arrived.

    The packets take the oldest such blocks, in order of delivery. If any assignment exists, this one does.
    """
    blocks_by_link = list_decoded_blocks(run)
    delivered = run.packets.dropna(subset="delivered_ms").sort_values(["delivered_ms", "arrival_ms"])
    for link, packets in delivered.groupby(["ue", "direction"]):
        header_bits = {sla["name"]: get_header_bits(run.config, sla) for sla in run.config.slices_by_link[link]}
        undecoded = deque(sorted(blocks_by_link[link], key=lambda block: block.delivery_time))
        decoded = []
        for packet in packets.itertuples():
            while undecoded and undecoded[0].delivery_time <= convert_to_ticks(packet.delivered_ms):
                insort(decoded, undecoded.popleft(), key=lambda block: block.latest_arrival)
            index = bisect_left(decoded, convert_to_ticks(packet.arrival_ms), key=lambda block: block.latest_arrival)
            required_bits = round(8 * packet.bytes) + header_bits[packet.slice]
            while required_bits:
                assert index < len(decoded), f"no block has the last {required_bits} bits of {packet}"
                taken_bits = min(required_bits, decoded[index].free_bits)
                required_bits -= taken_bits
                decoded[index].free_bits -= taken_bits
                if decoded[index].free_bits == 0:
                    del decoded[index]


def check_link_bits(run):
    """A link's `delivered_bits` and headers fit into its decoded blocks. This covers full buffers and segments too."""
    delivered_bits = Counter()
    for (ue, sla), row in zip(run.config.flows, run.result.flows, strict=True):
        header_bits = row["delivered_packets"] * get_header_bits(run.config, sla)
        delivered_bits[ue, get_direction(sla)] += row["delivered_bits"] + header_bits
    blocks_by_link = list_decoded_blocks(run)
    for link, link_bits in delivered_bits.items():
        decoded_bits = sum(block.free_bits for block in blocks_by_link[link])
        assert link_bits <= decoded_bits, f"link {link} delivers {link_bits} bits in blocks of {decoded_bits}"


def check_acknowledged_mode(run):
    """RLC AM loses nothing, unless its buffer overflows, late packets are discarded or its retransmissions run out."""
    config = run.config
    abandoned_counts = Counter(
        transmission.first.link
        for transmission in run.transmissions
        if transmission.last.row.transmission == config.max_tx_count and not transmission.last.row.decoded
    )
    for (ue, sla), row in zip(config.flows, run.result.flows, strict=True):
        may_overflow = row["arrived_bits"] > 8 * sla["traffic"].get("buffer_bytes", DEFAULT_BUFFER_BYTES)
        may_discard = config.document.get("discard_late") and "latency_ms" in sla
        may_give_up = abandoned_counts[ue, get_direction(sla)] >= MAX_RLC_TX_COUNT
        if config.is_acknowledged_mode(sla) and not (may_overflow or may_discard or may_give_up):
            assert row["dropped_bits"] == 0, f"a flow in acknowledged mode drops data: {row}"


def get_header_bits(config, sla):
    if not config.has_l2_headers:
        return 0
    return 8 * (AM_HEADER_BYTES if config.is_acknowledged_mode(sla) else UM_HEADER_BYTES)


def list_decoded_blocks(run):
    """Return each link's decoded blocks. With a processing capability, both ends take the times of TR 37.910 5.7.1."""
    config = run.config
    blocks_by_link = defaultdict(list)
    for transmission in run.transmissions:
        grant = transmission.last
        if not grant.row.decoded:
            continue
        numerology = grant.row.numerology
        latest_arrival = transmission.initial.first.start
        delivery_time = grant.slot_start + get_slot_ticks(numerology)
        if config.processing_capability:
            latest_arrival -= config.get_n2_ticks(numerology) / 2
            delivery_time = grant.end + config.get_n1_ticks(numerology, grant.row.symbol_count) / 2
        blocks_by_link[grant.link].append(DecodedBlock(latest_arrival, delivery_time, grant.row.bits))
    return blocks_by_link
