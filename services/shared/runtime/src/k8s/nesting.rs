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

impl Clipper {
    fn clip(&mut self, chunk: Bytes) -> Bytes {
        // Only what was cut needs a copy. `start` is where the part begins that stays.
        let (mut kept, mut start) = (Vec::new(), (self.depth <= DEEPEST).then_some(0));
        for (at, byte) in chunk.iter().enumerate() {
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
