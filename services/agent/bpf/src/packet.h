// Reads and rewrites packets. The helpers keep checksums right whether or not the link offloads them.
#pragma once
#include "maps.h"

enum { ETHERNET = 14, IPV4_HEADER = 20, IPV6_HEADER = 40, ICMP_HEADER = 8 };
enum { ICMP = 1, TCP = 6, UDP = 17, FRAGMENT = 44, ICMP6 = 58 };
enum { FIN = 1, SYN = 2, RST = 4, ACK = 16 };

struct ipv4 { u8 version, tos; u16 length, id, fragment; u8 ttl, protocol; u16 checksum; u32 source, destination; };
struct ipv6 { u32 version; u16 length; u8 protocol, ttl; struct address source, destination; };

struct packet {
	struct flow_key key;
	// Where its headers start.
	u32 network, transport;
	u32 fragment_id;
	bool ipv6, is_fragment, is_later_fragment;
	u8 tcp_flags;
};

INLINE bool same(const struct address *a, const struct address *b)
{
	return a->words[3] == b->words[3] && a->words[2] == b->words[2] && a->words[1] == b->words[1] &&
	       a->words[0] == b->words[0];
}

INLINE struct address mapped(u32 ipv4)
{
	return (struct address){ { 0, 0, net32(0xffff), ipv4 } };
}

INLINE void reverse(struct tuple *to, const struct tuple *from)
{
	*to = (struct tuple){ from->destination, from->source, from->destination_port, from->source_port };
}

INLINE bool read_network(struct __sk_buff *skb, struct packet *p)
{
	if (p->ipv6) {
		struct { u16 length; u8 protocol, ttl; } head;
		if (load_bytes(skb, p->network + 4, &head, 4) || load_bytes(skb, p->network + 8, &p->key.tuple, 32))
			return false;
		// These would pass for IPv4.
		struct address *source = &p->key.tuple.source, *destination = &p->key.tuple.destination;
		if (!(source->words[0] | source->words[1]) || !(destination->words[0] | destination->words[1]))
			return false;
		p->key.protocol = head.protocol;
		p->transport = p->network + IPV6_HEADER;
		if (head.protocol == FRAGMENT) {
			struct { u8 protocol, unused; u16 offset; u32 id; } fragment;
			if (load_bytes(skb, p->transport, &fragment, 8))
				return false;
			p->key.protocol = fragment.protocol;
			p->transport += 8;
			p->fragment_id = fragment.id;
			p->is_fragment = true;
			p->is_later_fragment = fragment.offset & net16(0xfff8);
		}
		return true;
	}
	struct ipv4 ip;
	if (load_bytes(skb, p->network, &ip, IPV4_HEADER) || (ip.version & 15) < 5)
		return false;
	p->key.tuple.source = mapped(ip.source);
	p->key.tuple.destination = mapped(ip.destination);
	p->key.protocol = ip.protocol;
	p->transport = p->network + (ip.version & 15) * 4;
	p->fragment_id = ip.id | ip.protocol << 16;
	p->is_fragment = ip.fragment & net16(0x3fff);
	p->is_later_fragment = ip.fragment & net16(0x1fff);
	return true;
}

// False for what is neither TCP nor UDP, and for a fragment that has overtaken its datagram's first.
INLINE bool read_transport(struct __sk_buff *skb, struct packet *p)
{
	u32 *ports = (u32 *)&p->key.tuple.source_port;
	if (p->key.protocol != TCP && p->key.protocol != UDP)
		return false;
	if (!p->is_later_fragment && (load_bytes(skb, p->transport, ports, 4) ||
				      (p->key.protocol == TCP && load_bytes(skb, p->transport + 13, &p->tcp_flags, 1))))
		return false;
	if (!p->is_fragment)
		return true;
	struct datagram datagram = { p->key.tuple.source, p->key.tuple.destination, p->fragment_id, p->key.link };
	if (!p->is_later_fragment)
		return !map_update(&fragments, &datagram, ports, ANY);
	u32 *known = map_lookup(&fragments, &datagram);
	if (known)
		*ports = *known;
	return known;
}

// Gives the change to the sum of the addresses, or a negative number.
INLINE s64 write_addresses(struct __sk_buff *skb, const struct packet *p, const struct tuple *to)
{
	s64 change = csum_diff(&p->key.tuple, 32, to, 32, 0);
	// IPv6 has no checksum of its own to cancel the change out of the sum that a card has reported.
	if (p->ipv6)
		return store_bytes(skb, p->network + 8, to, 32, RECOMPUTE_CSUM | INVALIDATE_HASH) ?: change;
	u32 both[2] = { to->source.words[3], to->destination.words[3] };
	return store_bytes(skb, p->network + 12, both, 8, INVALIDATE_HASH) ?:
		l3_csum_replace(skb, p->network + 10, 0, change, 0) ?: change;
}

INLINE bool rewrite(struct __sk_buff *skb, const struct packet *p, const struct tuple *to)
{
	s64 change = write_addresses(skb, p, to);
	if (change < 0 || p->is_later_fragment)
		return change >= 0;
	u32 checksum = p->transport + (p->key.protocol == TCP ? 16 : 6), flags = p->key.protocol == TCP ? 0 : MANGLED_0;
	u32 old_ports = *(u32 *)&p->key.tuple.source_port, ports = *(u32 *)&to->source_port;
	return !(l4_csum_replace(skb, checksum, 0, change, flags | PSEUDO_HEADER) ||
		 l4_csum_replace(skb, checksum, old_ports, ports, flags | 4) ||
		 store_bytes(skb, p->transport, &ports, 4, 0));
}

// Hands an outbound packet back to its sender's stack.
INLINE int turn_around(struct __sk_buff *skb)
{
	u16 macs[6];
	if (load_bytes(skb, 0, macs, 12) || store_bytes(skb, 0, macs + 3, 6, 0) || store_bytes(skb, 6, macs, 6, 0))
		return TC_DROP;
	return redirect(skb->ifindex, TO_INGRESS);
}
