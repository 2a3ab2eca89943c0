//! A UID or a port's ID, where one is kept for every pod.

use std::fmt;

use uuid::Uuid;

/// Nearly all are UUIDs, which take a third of the room as numbers. A KuryrPort can have any text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(Form);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Form {
    Uuid(Uuid),
    Text(Box<str>),
}

impl From<&str> for Id {
    fn from(text: &str) -> Self {
        let is_as_written = |uuid: &Uuid| uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == text;
        Self(
            Uuid::try_parse(text)
                .ok()
                .filter(is_as_written)
                .map_or_else(|| Form::Text(text.into()), Form::Uuid),
        )
    }
}

impl Id {
    pub fn is(&self, text: &str) -> bool {
        *self == text.into()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Form::Uuid(uuid) => uuid.hyphenated().fmt(f),
            Form::Text(text) => f.write_str(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_id_is_its_own_text_and_no_other_spelling(
            text in "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}|.{0,3}",
        ) {
            for spelling in [text.clone(), text.to_uppercase(), text.replace('-', ""), format!("{{{text}}}")] {
                prop_assert_eq!(&Id::from(&*spelling).to_string(), &spelling);
                prop_assert_eq!(Id::from(&*text).is(&spelling), text == spelling);
            }
        }
    }
}
