//! One HTTP exchange a connection, on a bare socket, so that a proxy can hang up at any point.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
};

type Headers = Vec<(String, String)>;

pub struct Request {
    pub method: String,
    pub path: String,
    headers: Headers,
    pub body: String,
}

pub struct Response {
    pub status: u16,
    headers: Headers,
    pub body: String,
}

impl Request {
    pub fn read(client: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(client);
        let head = read_head(&mut reader)?;
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(head.as_bytes()).map_err(io::Error::other)?;
        let mut request = Self {
            method: parsed.method.unwrap_or_default().to_owned(),
            path: parsed.path.unwrap_or_default().to_owned(),
            headers: owned(parsed.headers),
            body: String::new(),
        };
        let length = request.header("content-length").parse().unwrap_or(0);
        reader.take(length).read_to_string(&mut request.body)?;
        Ok(request)
    }

    /// Empty if there is none. The name is in lower case.
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    /// Keeps the Host header, from which OpenStack builds its links.
    pub fn forward(&self, port: u16) -> io::Result<Response> {
        let server = super::connect(port)?;
        // A reply to HTTP/1.0 has no chunks, and ends with the connection.
        write(&server, &format!("{} {} HTTP/1.0", self.method, self.path), &self.headers, &self.body)?;
        let mut reader = BufReader::new(server);
        let head = read_head(&mut reader)?;
        let mut slots = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut slots);
        parsed.parse(head.as_bytes()).map_err(io::Error::other)?;
        let body = io::read_to_string(reader)?;
        Ok(Response { status: parsed.code.unwrap_or(502), headers: owned(parsed.headers), body })
    }
}

impl Response {
    pub fn error(status: u16) -> Self {
        let headers = vec![("content-type".into(), "text/plain".into())];
        Self { status, headers, body: "refused by the test's proxy".into() }
    }

    pub fn too_many_requests(seconds: u64) -> Self {
        let mut response = Self::error(429);
        response.headers.push(("retry-after".into(), seconds.to_string()));
        response
    }

    /// In the headers and the body.
    pub fn replace(&mut self, old: &str, new: &str) {
        for text in self.headers.iter_mut().map(|(_, value)| value).chain([&mut self.body]) {
            *text = text.replace(old, new);
        }
    }

    pub fn send(&self, client: &TcpStream) -> io::Result<()> {
        write(client, &format!("HTTP/1.1 {} Proxied", self.status), &self.headers, &self.body)
    }
}

fn read_head(reader: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

fn owned(headers: &[httparse::Header]) -> Headers {
    headers.iter().map(|h| (h.name.to_lowercase(), String::from_utf8_lossy(h.value).into_owned())).collect()
}

fn write(mut to: &TcpStream, first_line: &str, headers: &Headers, body: &str) -> io::Result<()> {
    let kept = headers.iter().filter(|(name, _)| name != "connection" && name != "content-length");
    let kept: String = kept.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let length = body.len();
    to.write_all(
        format!("{first_line}\r\n{kept}connection: close\r\ncontent-length: {length}\r\n\r\n{body}")
            .as_bytes(),
    )
}
