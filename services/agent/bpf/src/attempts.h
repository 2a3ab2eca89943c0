// Notes connections until they are answered. The agent collects those that stay.
#pragma once
#include "packet.h"

// Set by the loader.
const volatile u32 records_attempts = 1;

INLINE void note_attempt(const struct packet *p)
{
	u32 fate = WAITING;
	if (!records_attempts ||
	    (p->key.protocol == UDP && (map_lookup(&heard_udp, &p->key) || map_lookup(&attempts, &p->key))))
		return;
	map_update(&attempts, &p->key, &fate, ANY);
}

// The first cause stands: our own refusals come back in as resets.
INLINE void note_failure(const struct flow_key *outbound, u32 fate)
{
	u32 *known = records_attempts ? map_lookup(&attempts, outbound) : 0;
	if (known && *known == WAITING)
		*known = fate;
}

// `tuple` is that of an inbound packet, as its receiver will see it.
INLINE void note_answer(const struct packet *p, const struct tuple *tuple)
{
	bool is_udp = p->key.protocol == UDP;
	if (!records_attempts || !(is_udp || (p->tcp_flags & RST) || (p->tcp_flags & (SYN | ACK)) == (SYN | ACK)))
		return;
	struct flow_key outbound = p->key;
	reverse(&outbound.tuple, tuple);
	if (p->tcp_flags & RST)
		return note_failure(&outbound, REFUSED);
	if (is_udp) {
		u8 heard = true;
		if (map_lookup(&heard_udp, &outbound))
			return;
		map_update(&heard_udp, &outbound, &heard, ANY);
	}
	map_delete(&attempts, &outbound);
}
