// The little of the kernel's interface that the program uses, so that building it takes clang and no headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;
typedef _Bool bool;
#define true 1
#define false 0

#define INLINE static inline __attribute__((always_inline))
#define SECTION(name) __attribute__((section(name), used))

// To and from the network's byte order.
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define net16(value) __builtin_bswap16(value)
#define net32(value) __builtin_bswap32(value)
#else
#define net16(value) (value)
#define net32(value) (value)
#endif

struct __sk_buff {
	u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
	u32 ingress_ifindex, ifindex, tc_index, cb[5], hash, tc_classid;
};
struct bpf_spin_lock { u32 val; };
struct bpf_sock { u32 bound_dev_if, family, type, protocol, mark, priority, src_ip4, src_ip6[4], src_port, dst_port,
	dst_ip4, dst_ip6[4], state; };
struct bpf_redir_neigh { u32 family, next_hop[4]; };

enum { TC_CONTINUE = -1, TC_DROP = 2 };
enum { HASH = 1, ARRAY = 2, PERCPU_ARRAY = 6, LRU_HASH = 9, LPM_TRIE = 11, QUEUE = 22 };
enum { NO_PREALLOC = 1 };
enum { ANY = 0, NOEXIST = 1, EXIST = 2 };
enum { RECOMPUTE_CSUM = 1, INVALIDATE_HASH = 2, PSEUDO_HEADER = 0x10, MANGLED_0 = 0x20 };
enum { TO_INGRESS = 1, CURRENT_NETNS = -1, TCP_LISTEN = 10, AF_INET = 2, AF_INET6 = 10 };

// Pinned by name, so that the next agent finds it.
#define MAP_OF(kind, size, flags) int (*type)[kind], (*max_entries)[size], (*map_flags)[flags], (*pinning)[1]
#define MAP(name, kind, K, V, size, flags) struct { MAP_OF(kind, size, flags); K *key; V *value; } name SECTION(".maps")

// None of these is reserved for programs under the GPL.
static void *(*map_lookup)(void *map, const void *key) = (void *)1;
static long (*map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*map_delete)(void *map, const void *key) = (void *)3;
static u32 (*random_u32)(void) = (void *)7;
static long (*store_bytes)(struct __sk_buff *, u32 at, const void *from, u32 length, u64 flags) = (void *)9;
static long (*l3_csum_replace)(struct __sk_buff *, u32 at, u64 from, u64 to, u64 size) = (void *)10;
static long (*l4_csum_replace)(struct __sk_buff *, u32 at, u64 from, u64 to, u64 flags) = (void *)11;
static long (*redirect)(u32 ifindex, u64 flags) = (void *)23;
static long (*load_bytes)(struct __sk_buff *, u32 at, void *to, u32 length) = (void *)26;
static s64 (*csum_diff)(const void *from, u32 from_size, const void *to, u32 to_size, u32 seed) = (void *)28;
static long (*change_tail)(struct __sk_buff *, u32 length, u64 flags) = (void *)38;
static long (*socket_release)(struct bpf_sock *) = (void *)86;
static long (*queue_push)(void *map, const void *value, u64 flags) = (void *)87;
static long (*queue_pop)(void *map, void *value) = (void *)88;
static long (*spin_lock)(struct bpf_spin_lock *) = (void *)93;
static long (*spin_unlock)(struct bpf_spin_lock *) = (void *)94;
static struct bpf_sock *(*tcp_socket)(struct __sk_buff *, void *tuple, u32 size, u64 netns, u64 flags) = (void *)99;
static long (*redirect_neigh)(u32 ifindex, struct bpf_redir_neigh *, int size, u64 flags) = (void *)152;
static u64 (*coarse_nanoseconds)(void) = (void *)160;
