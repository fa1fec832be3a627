use std::path::PathBuf;
use std::process::Command;

use crate::{Outcome, scratch_folder};

/// Paths of a new authority's certificate, and of a certificate for 127.0.0.1 that it signed.
pub struct Certificates {
    pub ca: String,
    pub cert: String,
    pub key: String,
}

impl Certificates {
    pub fn generate() -> Self {
        let folder: PathBuf = scratch_folder();
        let request = |rest: &str| {
            let words = "req -x509 -newkey rsa:2048 -nodes -days 2".split(' ').chain(rest.split(' '));
            Outcome::of(Command::new("openssl").current_dir(&folder).args(words)).succeeds();
        };
        request("-subj /CN=authority -keyout ca.key -out ca.pem");
        request(
            "-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
        );
        let [ca, cert, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| folder.join(name).display().to_string());
        Self { ca, cert, key }
    }
}
