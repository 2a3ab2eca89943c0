// Preloaded into User-Mode Linux. Before 6.13 it saves a process's registers in a buffer of fixed size, and the host
// restores only a whole XSAVE area. On a processor with AMX that is longer, so the guest would panic as init starts.
// What is cut off is AMX's state, which no guest can turn on, so zeros stand in for it.
#define _GNU_SOURCE
#include <cpuid.h>
#include <dlfcn.h>
#include <elf.h>
#include <string.h>
#include <sys/uio.h>

// From <sys/ptrace.h>, whose variadic prototype would clash with ours.
#define PTRACE_SETREGSET 0x4205

static long (*libc_ptrace)(int, ...);
// Not on the guest kernel's small stack. That kernel has one processor, so calls do not overlap.
static char area[1 << 16];
static struct iovec whole = {.iov_base = area};

__attribute__((constructor)) static void start(void) {
  unsigned eax, size, ecx, edx;
  __cpuid_count(0xd, 0, eax, size, ecx, edx);
  whole.iov_len = size;
  libc_ptrace = dlsym(RTLD_NEXT, "ptrace");
}

long ptrace(int request, int pid, void *address, void *data) {
  const struct iovec *saved = data;
  if (request == PTRACE_SETREGSET && address == (void *)NT_X86_XSTATE && saved->iov_len < whole.iov_len) {
    memcpy(area, saved->iov_base, saved->iov_len);
    data = &whole;
  }
  return libc_ptrace(request, pid, address, data);
}
