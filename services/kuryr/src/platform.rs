//! Where the program departs from what the C library would do.

/// The indexes are millions of small blocks, which cost glibc more time and more room.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc gives freed memory back only while the program goes on allocating, so a service at rest would keep its peak.
pub async fn return_freed_memory() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        mimalloc::collect(false);
    }
}

/// A static program can crash on loading the host's NSS modules, which belong to another glibc.
#[allow(unsafe_code)]
pub fn use_built_in_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both arguments are static C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// The linker sends all comparisons of bytes here. An empty Rust string points at no memory, and glibc's AVX-512 code
/// takes a hundred times as long over that as over any other. Most fields of a port or a pod are empty.
#[allow(unsafe_code)]
mod comparisons {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn __real_memcmp(a: *const c_void, b: *const c_void, length: usize) -> c_int;
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn __wrap_memcmp(a: *const c_void, b: *const c_void, length: usize) -> c_int {
        // SAFETY: the caller has meant these for memcmp.
        if length == 0 { 0 } else { unsafe { __real_memcmp(a, b, length) } }
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn __wrap_bcmp(a: *const c_void, b: *const c_void, length: usize) -> c_int {
        // SAFETY: bcmp takes the same arguments, and promises less.
        unsafe { __wrap_memcmp(a, b, length) }
    }
}
