//! The API server stores JSON of any depth, in `managedFields` and in fields that a CRD leaves open. Our parser gives up
//! at 128 levels, and one such object would then fail every list of its kind. So the client cuts it short.

use axum::body::{Body, Bytes, HttpBody};
use futures::TryStreamExt;
use http::{Response, header::CONTENT_TYPE};

/// No field in use lies nearly so deep.
const DEEPEST: u32 = 64;

/// Replaces each array or object below `DEEPEST` with null, wherever the stream's chunks end.
#[derive(Default)]
struct Clipper {
    depth: u32,
    is_in_string: bool,
    is_escaped: bool,
}

const ONES: u64 = u64::MAX / 255;

/// 1 in each byte of the word that equals `byte`, and 0 in the others.
fn flags(word: u64, byte: u8) -> u64 {
    let (difference, low) = (word ^ (ONES * u64::from(byte)), ONES * 0x7f);
    !(((difference & low) + low) | difference) >> 7 & ONES
}

impl Clipper {
    /// Takes eight bytes at a time while they are far from the limit and have no escape. Says how many it took.
    fn pass(&mut self, text: &[u8]) -> usize {
        let words = text.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
        let passed = words.take_while(|word| {
            if self.is_escaped || self.depth + 8 > DEEPEST || flags(*word, b'\\') != 0 {
                return false;
            }
            // The product has in each byte the sum of those up to it.
            let quotes = (flags(*word, b'"') + u64::from(self.is_in_string)).wrapping_mul(ONES);
            // A bracket differs from its brace in this bit alone.
            let count =
                |brace| ((flags(word | (ONES * 0x20), brace) & !quotes).wrapping_mul(ONES) >> 56) as u32;
            self.depth = (self.depth + count(b'{')).saturating_sub(count(b'}'));
            self.is_in_string = quotes >> 56 & 1 == 1;
            true
        });
        8 * passed.count()
    }

    fn clip(&mut self, chunk: Bytes) -> Bytes {
        // Only what was cut needs a copy. `start` is where the part begins that stays.
        let (mut kept, mut start) = (Vec::new(), (self.depth <= DEEPEST).then_some(0));
        let mut at = self.pass(&chunk);
        while let Some(byte) = chunk.get(at) {
            match (self.is_in_string, byte) {
                (true, _) if self.is_escaped => self.is_escaped = false,
                (true, b'\\') => self.is_escaped = true,
                (_, b'"') => self.is_in_string ^= true,
                (false, b'{' | b'[') => {
                    self.depth += 1;
                    if let Some(start) = start.take_if(|_| self.depth > DEEPEST) {
                        kept.extend([&chunk[start..at], b"null"].concat());
                    }
                }
                (false, b'}' | b']') => {
                    self.depth = self.depth.saturating_sub(1);
                    start = start.or((self.depth == DEEPEST).then_some(at + 1));
                }
                _ => {}
            }
            at += 1 + self.pass(&chunk[at + 1..]);
        }
        match start {
            Some(0) => chunk,
            start => [&kept, &chunk[start.unwrap_or(chunk.len())..]].concat().into(),
        }
    }
}

pub fn clip<B>(response: Response<B>) -> Response<Body>
where
    B: HttpBody<Data = Bytes, Error: Into<tower::BoxError>> + Send + 'static,
{
    let is_json =
        response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/json"));
    let mut clipper = Clipper::default();
    response.map(Body::new).map(|body| match is_json {
        true => Body::from_stream(body.into_data_stream().map_ok(move |chunk| clipper.clip(chunk))),
        false => body,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn words_are_read_as_single_bytes_are() {
        fn value(random: &mut fastrand::Rng, levels: u32) -> Value {
            let mut text = || String::from_iter((0..random.u8(..12)).flat_map(|_| random.choice(PARTS)));
            const PARTS: [&str; 10] = ["{", "}", "[", "]", "\"", "\\", "é", "z", "|", "some words"];
            let (key, other) = (text(), text());
            match levels.checked_sub(1) {
                None => json!(key),
                Some(below) if random.bool() => json!([other, value(random, below), key]),
                Some(below) => json!({key: value(random, below), "more words": [other]}),
            }
        }
        let mut random = fastrand::Rng::with_seed(1);
        for levels in 0..2 * DEEPEST {
            let text = value(&mut random, levels).to_string();
            let mut clipper = Clipper::default();
            let singly = Vec::from_iter(text.bytes().flat_map(|it| clipper.clip(vec![it].into())));
            assert_eq!(Clipper::default().clip(text.into()), singly);
        }
    }

    #[test]
    fn a_deep_value_is_cut_and_all_around_it_stays_however_the_stream_is_split() {
        let text = json!("\\\"{[".repeat(100));
        let deep = format!("{}{text}{}", r#"{"a":["#.repeat(5000), "]}".repeat(5000));
        let whole = format!(r#"{{"before":{text},"deep":{deep},"after":[{deep},1]}}"#);
        for size in [1, 2, 7, 4096, whole.len()] {
            let mut clipper = Clipper::default();
            let clipped =
                whole.as_bytes().chunks(size).flat_map(|it| clipper.clip(Bytes::copy_from_slice(it)));
            let value: Value = serde_json::from_slice(&Vec::from_iter(clipped)).unwrap();
            assert_eq!((&value["before"], &value["after"][1]), (&text, &json!(1)));
            assert!(value["deep"]["a"][0]["a"].is_array());
        }
    }
}
