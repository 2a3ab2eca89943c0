// Runs the eBPF program as native code, with the kernel's helpers imitated. An input is a series of frames, each an
// edit of a plausible one. Checksums that were right must stay right, and what is for no Service must pass unchanged.
#include "../../services/agent/bpf/src/proxy.c"

#define CHECK(condition) ((condition) ? (void)0 : __builtin_abort())
#define copy __builtin_memmove
#define differ __builtin_memcmp

enum { LARGEST = 256, ENTRIES = 256, POD_LINK = 2, NODE_LINK = 3, CLIENT = 2, SERVICE = 10, EMPTY = 11, BACKEND = 20 };

static struct frame { u8 bytes[LARGEST]; u32 length; } frame, last;
// A deleted entry stays readable, as it does in the kernel until the program ends.
static struct entry { void *map, *key, *value; } entries[ENTRIES];
static u32 entry_count, dice;
static u64 nanoseconds;
static struct bpf_sock listener = { .state = TCP_LISTEN };

struct sizes { u32 key, value; };
static struct sizes sizes_of(void *map)
{
#define SIZES(name) if (map == &name) return (struct sizes){ sizeof(*name.key), sizeof(*name.value) }
	SIZES(frontends); SIZES(pools); SIZES(backends); SIZES(members); SIZES(nodes); SIZES(links); SIZES(routes);
	SIZES(flows); SIZES(usage); SIZES(refusals); SIZES(affinities); SIZES(direct_udp); SIZES(fragments);
	SIZES(attempts); SIZES(heard_udp);
	CHECK(map == &rota);
	return (struct sizes){ 0, sizeof(*rota.value) };
}

// Any key finds the first route, and the head of the queue.
static struct entry *find(void *map, const void *key)
{
	for (struct entry *it = entries; it < entries + entry_count; it++)
		if (it->map == map && (map == &routes || map == &rota || !differ(it->key, key, sizes_of(map).key)))
			return it;
	return 0;
}

static void *clone(const void *from, u32 size) { return copy(__builtin_malloc(size), from, size); }

static long add(void *map, const void *key, const void *value)
{
	if (entry_count == ENTRIES)
		return -7;
	entries[entry_count++] = (struct entry){ map, clone(key, sizes_of(map).key), clone(value, sizes_of(map).value) };
	return 0;
}

static void *lookup(void *map, const void *key) { struct entry *it = find(map, key); return it ? it->value : 0; }
static long delete(void *map, const void *key) { struct entry *it = find(map, key); return it ? it->map = 0, 0 : -2; }
static long push(void *map, const void *value, u64 flags) { return add(map, "", value); }

static long update(void *map, const void *key, const void *value, u64 flags)
{
	struct entry *old = find(map, key);
	long error = old && flags == NOEXIST ? -17 : !old && flags == EXIST ? -2 : add(map, key, value);
	if (old && !error)
		old->map = 0;
	return error;
}

static long pop(void *map, void *value)
{
	void *head = lookup(map, 0);
	return head ? copy(value, head, sizes_of(map).value), delete(map, 0) : -2;
}

static u32 sum(const void *bytes, u32 length, u32 seed)
{
	u32 total = fold(seed);
	for (const u8 *at = bytes; length; at += 2, length -= length > 1 ? 2 : 1) {
		u16 word = 0;
		copy(&word, at, length > 1 ? 2 : 1);
		total += word;
	}
	return fold(total);
}

static s64 difference(const void *from, u32 from_size, const void *to, u32 to_size, u32 seed)
{
	return fold(sum(to, to_size, seed) + (u16)~sum(from, from_size, 0));
}

static bool is_inside(u32 at, u32 length) { return at <= frame.length && length <= frame.length - at; }

static long load(struct __sk_buff *skb, u32 at, void *to, u32 length)
{
	return is_inside(at, length) ? copy(to, frame.bytes + at, length), 0 : (__builtin_memset(to, 0, length), -14);
}

static long store(struct __sk_buff *skb, u32 at, const void *from, u32 length, u64 flags)
{
	return is_inside(at, length) ? copy(frame.bytes + at, from, length), 0 : -14;
}

static long replace(struct __sk_buff *skb, u32 at, u64 from, u64 to, u64 flags)
{
	u16 checksum;
	if (at % 2 || load(skb, at, &checksum, 2))
		return -14;
	if (flags & MANGLED_0 && !checksum)
		return 0;
	checksum = ~fold((u16)~checksum + (u16)~fold(from) + fold(to));
	checksum = flags & MANGLED_0 && !checksum ? 0xffff : checksum;
	return store(skb, at, &checksum, 2, 0);
}

static long resize(struct __sk_buff *skb, u32 length, u64 flags)
{
	CHECK(length <= LARGEST);
	while (frame.length < length)
		frame.bytes[frame.length++] = 0;
	skb->len = frame.length = length;
	return 0;
}

static u32 roll(void) { return dice = dice * 1664525 + 1013904223; }
static u64 time_now(void) { return nanoseconds; }
static long lock(struct bpf_spin_lock *it) { CHECK(!it->val++); return 0; }
static long unlock(struct bpf_spin_lock *it) { CHECK(it->val--); return 0; }
static long release(struct bpf_sock *socket) { return 0; }
static long send_back(u32 link, u64 flags) { return 7; }
static long send_on(u32 link, struct bpf_redir_neigh *hop, int size, u64 flags) { return 7; }
static struct bpf_sock *look_for_socket(struct __sk_buff *skb, void *tuple, u32 size, u64 netns, u64 flags)
{
	return roll() >> 30 ? 0 : &listener;
}

static struct address host(bool ipv6, u8 number)
{
	return ipv6 ? (struct address){ { net32(0xfd000000), 0, 0, net32(number) } } : mapped(net32(10 << 24 | number));
}

// Of each family and protocol: a Service with two backends, one of them the client itself, and a Service with none.
static void fill_maps(void)
{
	for (u32 kind = 0; kind < 8; kind++) {
		bool ipv6 = kind & 1, is_empty = kind & 4;
		struct pool_id id = { kind, .protocol = kind & 2 ? UDP : TCP, .ipv6 = ipv6 };
		add(&frontends, &(struct frontend){ host(ipv6, is_empty ? EMPTY : SERVICE), 0, net16(80), id.protocol }, &id);
		if (is_empty)
			continue;
		add(&frontends, &(struct frontend){ ipv6 ? (struct address){} : mapped(0), ANY_NODE, net16(81), id.protocol }, &id);
		add(&pools, &id, &(struct pool){ 2, ipv6 ? 60 : 0 });
		for (struct pool_id slot = id; slot.slot < 2; slot.slot++) {
			struct endpoint backend = { host(ipv6, slot.slot ? CLIENT : BACKEND), net16(8080) };
			add(&backends, &slot, &backend);
			add(&members, &(struct member){ id, backend }, "");
		}
	}
	for (u32 number = 0; number <= NODE_LINK; number++) {
		struct address node = host(number & 1, 1 + number / 2 * 2);
		add(&nodes, &node, &(struct node){ 5 + number / 2, number < 2 });
		add(&usage, &number, &(s64){ 0 });
	}
	add(&links, &(u32){ POD_LINK }, &(struct link){});
	add(&links, &(u32){ NODE_LINK }, &(struct link){ 5 });
	add(&routes, &(struct route){}, &(struct address){});
}

static bool is_ipv6(void) { return frame.bytes[12] == 0x86; }
static u8 *protocol(void) { return frame.bytes + ETHERNET + (is_ipv6() ? 6 : 9); }
static u8 *addresses(void) { return frame.bytes + ETHERNET + (is_ipv6() ? 8 : 12); }
static u32 width(void) { return is_ipv6() ? 16 : 4; }
static u32 transport(void) { return ETHERNET + (is_ipv6() ? IPV6_HEADER : (frame.bytes[ETHERNET] & 15) * 4); }

static void begin_frame(bool ipv6, u8 kind, const u8 *source, const u8 *destination)
{
	frame = (struct frame){ { [12] = ipv6 ? 0x86 : 0x08, ipv6 ? 0xdd : 0, ipv6 ? 0x60 : 0x45 } };
	*protocol() = kind;
	copy(addresses(), source, width());
	copy(addresses() + width(), destination, width());
	frame.length = transport() + 24;
}

// A call of a Service, a reply to the last frame, or an ICMP error about that.
static void choose_frame(u8 choice)
{
	if (!(choice & 4) || !last.length) {
		struct address from = host(choice & 1, CLIENT), to = host(choice & 1, SERVICE);
		u32 skip = choice & 1 ? 0 : 12;
		begin_frame(choice & 1, choice & 2 ? UDP : TCP, (u8 *)&from + skip, (u8 *)&to + skip);
		copy(frame.bytes + transport(), (u8[14]){ 200, 0, 0, 80, [12] = 0x50, SYN }, 14);
		return;
	}
	frame = last;
	u8 *source = last.bytes + (addresses() - frame.bytes), *old = last.bytes + transport();
	begin_frame(is_ipv6(), choice & 1 ? (is_ipv6() ? ICMP6 : ICMP) : *protocol(), source + width(), source);
	if (choice & 1) {
		frame.bytes[transport()] = 3;
		copy(frame.bytes + transport() + ICMP_HEADER, last.bytes + ETHERNET, 48);
		frame.length = transport() + ICMP_HEADER + 48;
	} else {
		copy(frame.bytes + transport(), (u8[14]){ old[2], old[3], old[0], old[1], [12] = 0x50, ACK }, 14);
	}
}

// Where the transport's checksum is; 0 if the frame has none that can be checked.
static u32 checksum_at(void)
{
	u8 kind = *protocol(), *flags = frame.bytes + ETHERNET + 6;
	u32 at = kind == TCP ? 16 : kind == UDP ? 6 : kind == (is_ipv6() ? ICMP6 : ICMP) ? 2 : 0;
	return at && (is_ipv6() || !((flags[0] & 0x3f) | flags[1])) && is_inside(transport(), at + 2) ? transport() + at : 0;
}

static u16 transport_sum(void)
{
	u32 length = frame.length - transport();
	u32 pseudo = *protocol() == ICMP ? 0 : sum(addresses(), 2 * width(), net16(*protocol()) + net16(length));
	return sum(frame.bytes + transport(), length, pseudo);
}

static u16 header_sum(void) { return sum(frame.bytes + ETHERNET, transport() - ETHERNET, 0); }

static bool seal(void)
{
	if (transport() < ETHERNET + IPV4_HEADER || transport() > frame.length)
		return false;
	if (checksum_at())
		replace(0, checksum_at(), 0, transport_sum(), 0);
	if (!is_ipv6())
		replace(0, ETHERNET + 10, 0, header_sum(), 0);
	return true;
}

static void check_sums(void)
{
	u32 at = checksum_at();
	CHECK(is_ipv6() || header_sum() == 0xffff);
	CHECK(!at || transport_sum() % 0xffff == 0 || (*protocol() == UDP && !(frame.bytes[at] | frame.bytes[at + 1])));
}

static bool has_flows(void)
{
	for (u32 at = 0; at < entry_count; at++)
		if (entries[at].map == &flows)
			return true;
	return false;
}

static void run(u8 choice)
{
	bool was_sealed = seal(), had_flows = has_flows();
	struct __sk_buff skb = { frame.length, .tc_classid = choice & 16 ? NODE_LINK : POD_LINK };
	copy(&skb.protocol, frame.bytes + 12, 2);
	struct frame before = frame;
	int verdict = choice & 8 ? kuryr_ingress(&skb) : kuryr_egress(&skb);
	if (verdict == TC_DROP)
		return;
	if (verdict == TC_CONTINUE && !had_flows)
		CHECK(!differ(&before, &frame, sizeof(frame)));
	if (was_sealed)
		check_sums();
	last = frame;
}

// Each frame: what to start from and where it passes, the time since the last, how much to cut off, and the edits.
int LLVMFuzzerTestOneInput(const u8 *data, unsigned long size)
{
	map_lookup = lookup, map_update = update, map_delete = delete, queue_push = push, queue_pop = pop;
	load_bytes = load, store_bytes = store, l3_csum_replace = l4_csum_replace = replace, csum_diff = difference;
	change_tail = resize, redirect = send_back, redirect_neigh = send_on, random_u32 = roll;
	spin_lock = lock, spin_unlock = unlock, tcp_socket = look_for_socket, socket_release = release;
	coarse_nanoseconds = time_now;
	dice = nanoseconds = last.length = 0;
	fill_maps();
	for (const u8 *end = data + size; end - data >= 3;) {
		u8 choice = *data++, pause = *data++, cut = *data++;
		nanoseconds += (u64)pause * pause * pause << 23;
		dice += pause;
		choose_frame(choice);
		for (u32 edits = choice >> 5; edits && end - data >= 2; edits--, data += 2)
			frame.bytes[data[0] % frame.length] = data[1];
		frame.length -= cut < frame.length - ETHERNET ? cut : 0;
		run(choice);
	}
	while (entry_count)
		entry_count--, __builtin_free(entries[entry_count].key), __builtin_free(entries[entry_count].value);
	return 0;
}
