// Turns a packet into the answer of a closed port.
#pragma once
#include "attempts.h"

INLINE u16 fold(u32 sum)
{
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

INLINE bool make_reset(struct __sk_buff *skb, const struct packet *p)
{
	struct { u32 sequence, acknowledged; u8 length, flags; u16 window; } old, new;
	struct tuple back;
	if (load_bytes(skb, p->transport + 4, &old, 12))
		return false;
	new = (typeof(new)){ .acknowledged = net32(net32(old.sequence) + 1), .length = old.length, .flags = RST | ACK };
	reverse(&back, &p->key.tuple);
	return rewrite(skb, p, &back) && !store_bytes(skb, p->transport + 4, &new, 12, 0) &&
	       !l4_csum_replace(skb, p->transport + 16, 0, csum_diff(&old, 12, &new, 12, 0), 0);
}

// The message quotes the addresses and the UDP header, which is what a socket is found by.
INLINE bool make_unreachable(struct __sk_buff *skb, const struct packet *p)
{
	struct { u8 type, code; u16 checksum; u32 unused; } icmp = {};
	u32 udp[2], header = p->ipv6 ? IPV6_HEADER : IPV4_HEADER, quote = ETHERNET + header + ICMP_HEADER, sum;
	const struct tuple *tuple = &p->key.tuple;
	if (load_bytes(skb, p->transport, udp, 8) || change_tail(skb, quote + header + 8, 0) ||
	    store_bytes(skb, quote + header, udp, 8, 0))
		return false;
	sum = csum_diff(0, 0, udp, 8, 0);
	if (p->ipv6) {
		struct ipv6 ip = { net32(6 << 28), ((u16 *)udp)[2], UDP, 64, tuple->source, tuple->destination };
		u32 pseudo[2] = { net32(ICMP_HEADER + IPV6_HEADER + 8), net32(ICMP6) };
		icmp.type = 1, icmp.code = 4;
		sum = csum_diff(0, 0, &ip, IPV6_HEADER, csum_diff(0, 0, tuple, 32, csum_diff(0, 0, pseudo, 8, sum)));
		if (store_bytes(skb, quote, &ip, IPV6_HEADER, 0))
			return false;
		ip.length = net16(ICMP_HEADER + IPV6_HEADER + 8), ip.protocol = ICMP6;
		ip.source = tuple->destination, ip.destination = tuple->source;
		if (store_bytes(skb, ETHERNET, &ip, IPV6_HEADER, 0))
			return false;
	} else {
		struct ipv4 ip = { .version = 0x45, .length = net16(IPV4_HEADER + 8), .ttl = 64, .protocol = UDP,
				   .source = tuple->source.words[3], .destination = tuple->destination.words[3] };
		icmp.type = 3, icmp.code = 3;
		// With its checksum, the quoted header adds nothing to the sum.
		ip.checksum = ~fold(csum_diff(0, 0, &ip, IPV4_HEADER, 0));
		if (store_bytes(skb, quote, &ip, IPV4_HEADER, 0))
			return false;
		ip.length = net16(2 * IPV4_HEADER + ICMP_HEADER + 8), ip.protocol = ICMP, ip.checksum = 0;
		ip.source = tuple->destination.words[3], ip.destination = tuple->source.words[3];
		ip.checksum = ~fold(csum_diff(0, 0, &ip, IPV4_HEADER, 0));
		if (store_bytes(skb, ETHERNET, &ip, IPV4_HEADER, 0))
			return false;
	}
	icmp.checksum = ~fold(csum_diff(0, 0, &icmp, ICMP_HEADER, sum));
	return !store_bytes(skb, ETHERNET + header, &icmp, ICMP_HEADER, 0);
}

INLINE int refuse(struct __sk_buff *skb, const struct packet *p, u32 why)
{
	u64 *count = map_lookup(&refusals, &why);
	if (count)
		*count += 1;
	note_failure(&p->key, why);
	bool made = p->key.protocol == TCP ? make_reset(skb, p) : make_unreachable(skb, p);
	return made ? turn_around(skb) : TC_DROP;
}
