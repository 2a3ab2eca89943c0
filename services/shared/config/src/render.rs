//! The table of options as text: the effective settings, the sample file and the reference.

use crate::{
    Config, ini,
    options::{self, IGNORED_KEYS, IGNORED_SECTIONS, Key, Opt, SECTIONS},
    report::Origin,
    value::{Kind, Value},
};

const WIDTH: usize = 78;

impl Config {
    /// The settings as a valid file, each under its origin, with secrets masked.
    ///
    /// An option is left out if it is not written and has no default or no effect.
    pub fn effective(&self) -> String {
        sections(|key, opt| {
            let setting = &self.values[&key];
            let no_effect = opt.why_no_effect();
            if setting.origin == Origin::Default && (setting.value == Value::Unset || no_effect.is_some()) {
                return None;
            }
            let origin = setting.origin.to_string().replace(['\n', '\r'], " ");
            let note = no_effect.map(|reason| format!("; no effect. {reason}")).unwrap_or_default();
            // The options that it points to are shown in this section, so it must not point away again.
            let followed = if key.name == "auth_section" { "#" } else { "" };
            Some(format!("# {origin}{note}\n{followed}{}\n", assignment(opt, &setting.value)))
        })
    }
}

/// The text of `etc/kuryr.conf.sample`: every option that has an effect, commented out at its default.
pub fn sample() -> String {
    let head = comment(
        "Settings for Kuryr. The values shown are the defaults. The controller needs credentials in \
         [neutron], and project, pod_subnet, pod_security_groups and service_subnet in \
         [neutron_defaults]; a node needs neither section. \
         `kuryr check-config` checks a file, and docs/configuration.md has the syntax \
         and the original's other options.",
    );
    let body = sections(|_, opt| {
        opt.why_no_effect().is_none().then(|| {
            let help = comment(&format!("{} Takes {}.", opt.help, opt.kind));
            format!("\n{help}#{}\n", assignment(opt, &opt.default_value().0))
        })
    });
    format!("{head}\n{body}")
}

/// The reference tables of `docs/configuration.md`, in Markdown.
pub fn reference() -> String {
    let mut text = String::from("## Options\n\nA † marks an option that the original does not have.\n");
    for (section, opts) in SECTIONS {
        let rows: String = opts.iter().filter(|opt| opt.why_no_effect().is_none()).map(row).collect();
        if !rows.is_empty() {
            text += &format!(
                "\n### [{section}]\n\n| Option | Takes | Default | Meaning |\n|---|---|---|---|\n{rows}"
            );
        }
    }

    text += "\n## Values that are refused\n\nEach asks for something that is not built yet.\n\n";
    text += "| Option | Value | Asks for |\n|---|---|---|\n";
    for (key, opt) in options::all() {
        let refused = refused(opt.kind);
        for group in refused.chunk_by(|a, b| a.1 == b.1) {
            let names = code(group.iter().map(|(name, _)| name.as_str()));
            text += &format!("| `{key}` | {names} | {} |\n", group[0].1);
        }
    }

    text += "\n## Options that have no effect\n\nThey are checked and accepted.\n\n";
    text += "| Option | Reason |\n|---|---|\n";
    for (key, opt) in options::all() {
        if let Some(reason) = opt.why_no_effect() {
            text += &format!("| `{key}` | {reason}{} |\n", old_names(opt));
        }
    }
    text + &format!(
        "\nThese are accepted unread and without a warning, where `*` is any text:\n\n\
         - the sections {};\n- in any section, the keys {}.\n",
        code(IGNORED_SECTIONS.iter().copied()),
        code(IGNORED_KEYS.iter().copied()),
    )
}

/// Each section that has any text, under its header.
fn sections(text: impl Fn(Key, &Opt) -> Option<String>) -> String {
    let section = |(name, opts): &(&'static str, &[Opt])| {
        let body: String = opts.iter().filter_map(|opt| text(Key::new(name, opt.name), opt)).collect();
        (!body.is_empty()).then(|| format!("[{name}]\n{body}"))
    };
    SECTIONS.iter().filter_map(section).collect::<Vec<_>>().join("\n")
}

/// A line that reads back as the same value.
fn assignment(opt: &Opt, value: &Value) -> String {
    // Not `$$`, which would misread after a backslash.
    let text = value.to_string().replace('$', "\\$");
    let plain = text.trim() == text && ini::unquote(&text).is_none() && !text.contains(['#', ';', '{']);
    match (text.as_str(), plain) {
        ("", _) => format!("{} =", opt.name),
        (_, true) => format!("{} = {text}", opt.name),
        (_, false) => format!("{} = \"{text}\"", opt.name),
    }
}

fn comment(text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut().filter(|line| line.len() + 1 + word.len() <= WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(format!("# {word}")),
        }
    }
    lines.join("\n") + "\n"
}

fn row(opt: &Opt) -> String {
    let default = match opt.default_value().0 {
        Value::Unset => String::new(),
        value => format!("`{value}`"),
    };
    let mark = if opt.new { " †" } else { "" };
    let help = opt.help.replace("$$", "`$$`");
    format!("| `{}`{mark} | {} | {default} | {help}{} |\n", opt.name, opt.kind, old_names(opt))
}

fn old_names(opt: &Opt) -> String {
    let mut text = String::new();
    if !opt.old_names.is_empty() {
        text += &format!(" Formerly {}.", code(opt.old_names.iter().copied()));
    }
    if let Kind::OneOf(choices) | Kind::List(&Kind::OneOf(choices)) = opt.kind {
        for old in choices.iter().filter(|choice| choice.is_old() && choice.needs.is_built()) {
            text += &format!(" `{}` means {}.", old.name, code(old.means.iter().copied()));
        }
    }
    text
}

/// The values of `kind` that are not built, each with the feature's description.
fn refused(kind: Kind) -> Vec<(String, String)> {
    match kind {
        Kind::Switch(value, feature) if !feature.is_built() => vec![(value.to_string(), feature.to_string())],
        Kind::OneOf(choices) => choices
            .iter()
            .filter(|choice| !choice.needs.is_built())
            .map(|choice| (choice.name.into(), choice.needs.to_string()))
            .collect(),
        Kind::List(item) => refused(*item),
        Kind::Dict(key, value) => [refused(*key), refused(*value)].concat(),
        _ => Vec::new(),
    }
}

fn code<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
