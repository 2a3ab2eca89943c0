use kuryr_config::Config;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use crate::{load, password, settings};

const LINES: &[(&str, &str, &str)] = &[
    ("DEFAULT", "debug", "true"),
    ("kubernetes", "api_root", "http://192.0.2.1:8080"),
    ("kubernetes", "enabled_handlers", "vif, kuryrport"),
    ("neutron", "username", "two words"),
    ("neutron_defaults", "resource_tags", "a,b"),
    ("vif_pool", "ports_pool_min", "7"),
];

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "\n[neutron]\n", "\n[vif_pool]\n", "\nusername=", "\npassword=", "\nauth_section=", "\nauth_url=",
    "\nvif_pool_mapping=", "\nports_pool_max=", "\n", " ", "$", "${", "{", "}", "username", "\\", "'", "#",
    ":", ",", "[", "]", "\u{e9}", "1", "\r", "http://", "noop",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn spaces_line_ends_and_a_byte_order_mark_change_nothing(
        pads in vec(vec("[ \t\u{a0}]{0,2}", 6), LINES.len()),
        end in select(&["\n", "\r\n", "\r"][..]),
        mark in select(&["", "\u{feff}"][..]),
    ) {
        let (mut clean, mut untidy) = (String::new(), mark.to_owned());
        for ((section, key, value), pads) in LINES.iter().zip(&pads) {
            let [a, b, c, d, e, f] = &pads[..] else { unreachable!() };
            clean += &format!("[{section}]\n{key}={value}\n");
            untidy += &format!("{a}[{section}]{b}{end}{c}{key}{d}={e}{value}{f}{end}");
        }
        prop_assert_eq!(load(&untidy), load(&clean));
    }

    #[test]
    fn any_password_can_be_written(secret in "[ -~]{1,24}") {
        let config = load(&format!("[neutron]\npassword = \"{}\"", secret.replace('$', "\\$")));
        prop_assert_eq!(password(&config), secret);
    }

    #[test]
    fn any_text_is_refused_at_a_line_or_reads_back_the_same(pieces in vec(select(PIECES), 0..10)) {
        match Config::from_text(&format!("[neutron]\ncloud={}", pieces.concat())) {
            Ok(config) => prop_assert_eq!(settings(&load(&config.effective())), settings(&config)),
            Err(errors) => prop_assert!(errors.to_string().lines().all(|line| line.starts_with("kuryr.conf:"))),
        }
    }
}
