//! Each `sslmode` against a real server, with certificates from the `openssl` program.

use std::{fs, path::Path, process::Command};

use agentkit_core::ErrorKind;

use crate::{
    database::{append, fails, key, try_open},
    postgres_server::Server,
};

fn make_certificates(folder: &Path) {
    let openssl = |arguments: String| {
        let mut command = Command::new("openssl");
        let output =
            command.args(arguments.split_whitespace()).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    let request = |name: &str| {
        format!(
            "req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key \
             -subj /CN={name}"
        )
    };
    let address = "subjectAltName=IP:127.0.0.1";
    for name in ["ca", "self-signed"] {
        openssl(format!("{} -x509 -out {name}.crt -addext {address}", request(name)));
    }
    fs::write(folder.join("named"), address).unwrap();
    fs::write(folder.join("misnamed"), "subjectAltName=DNS:elsewhere.invalid").unwrap();
    for (name, options) in [
        ("named", "-extfile named"),
        ("misnamed", "-extfile misnamed"),
        ("agentkit", "-extfile misnamed"),
    ] {
        openssl(format!("{} -out {name}.csr", request(name)));
        openssl(format!(
            "x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out {name}.crt {options}"
        ));
    }
    // Version 1 certificates. OpenSSL makes them by default until 3.2, and then only on request.
    let help = Command::new("openssl").args(["req", "-help"]).output().unwrap();
    let on_request =
        String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("-x509v1");
    fs::write(folder.join("empty.cnf"), "").unwrap();
    let version_1 = if on_request { "-x509v1" } else { "-x509" };
    for (name, subject, issuer) in [
        ("bare", "bare", "-CA ca.crt -CAkey ca.key"),
        ("bare-client", "agentkit", "-CA ca.crt -CAkey ca.key"),
        ("bare-self-signed", "bare", ""),
    ] {
        let request = request(name).replace(&format!("CN={name}"), &format!("CN={subject}"));
        openssl(format!("{request} -config empty.cnf {version_1} {issuer} -out {name}.crt"));
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn each_mode_checks_what_libpq_checks() {
    let server = Server::start();
    let folder = tempfile::tempdir().unwrap();
    make_certificates(folder.path());
    let file = |name: &str| fs::read(folder.path().join(name)).unwrap();
    let serve = |name: &str, rule: &str| {
        server.crash();
        server.put("data/server.crt", &file(&format!("{name}.crt")));
        server.put("data/server.key", &file(&format!("{name}.key")));
        server.put("data/pg_hba.conf", format!("hostssl all all 127.0.0.1/32 {rule}").as_bytes());
        server.start_again();
    };
    let url = |query: &str| {
        format!("{}?{}", server.url(), query.replace('$', &format!("{}/", folder.path().display())))
    };
    let works = async |query: &str| {
        let store = agentkit_store::open(&url(query)).await.expect(query);
        store.write(&key("s"), append(&[&"x".repeat(100_000)])).await.expect(query);
    };
    let refused = async |query: &str, words: &str| {
        fails(try_open(&url(query)).await, ErrorKind::Store, words);
    };

    works("sslmode=disable").await;
    works("sslmode=prefer").await;
    works("sslmode=allow").await;
    refused("sslmode=allow&password=wrong", "password authentication failed").await;
    refused("ssl=true", "does not support TLS").await;
    for mode in ["require", "verify-ca", "verify-full"] {
        refused(&format!("sslmode={mode}&sslrootcert=$ca.crt"), "does not support TLS").await;
    }

    // From here on the server takes only encrypted connections.
    server.put("data/ca.crt", &file("ca.crt"));
    server.configure("ssl = on\nssl_ca_file = 'ca.crt'");
    serve("named", "scram-sha-256");
    refused("sslmode=disable", "no pg_hba.conf entry").await;
    for query in ["", "sslmode=allow", "ssl=true&sslsni=0", "host=&hostaddr=127.0.0.1"] {
        works(query).await;
    }
    works("sslmode=require&channel_binding=require").await;
    for mode in ["prefer", "require", "verify-ca", "verify-full"] {
        works(&format!("sslmode={mode}&sslrootcert=$ca.crt")).await;
        refused(&format!("sslmode={mode}&sslrootcert=$self-signed.crt"), "UnknownIssuer").await;
    }
    refused("sslmode=verify-full", "invalid peer certificate").await;
    refused("sslrootcert=system", "invalid peer certificate").await;

    serve("self-signed", "scram-sha-256");
    works("sslmode=require").await;
    works("sslmode=verify-full&sslrootcert=$self-signed.crt").await;
    refused("sslmode=verify-ca&sslrootcert=$ca.crt", "invalid peer certificate").await;

    serve("bare", "scram-sha-256");
    works("sslmode=require").await;
    works("sslmode=require&ssl_max_protocol_version=TLSv1.2&channel_binding=require").await;
    for query in ["sslmode=verify-ca&sslrootcert=$ca.crt", "sslrootcert=system"] {
        refused(query, "reissue it with `openssl x509").await;
    }
    serve("bare-self-signed", "cert");
    let bare = "sslmode=verify-ca&sslrootcert=$bare-self-signed.crt&sslcert=$bare-client.crt";
    works(&format!("{bare}&sslkey=$bare-client.key")).await;
    let mismatched = try_open(&url(&format!("{bare}&sslkey=$bare.key"))).await;
    fails(mismatched, ErrorKind::Config, "does not belong to the key");

    server.configure("ssl_max_protocol_version = 'TLSv1.2'");
    serve("misnamed", "cert");
    let identity = "sslrootcert=$ca.crt&sslcert=$agentkit.crt&sslkey=$agentkit.key";
    works(&format!("sslmode=verify-ca&{identity}")).await;
    refused(&format!("sslmode=verify-full&{identity}"), "not valid for name").await;
    refused("sslmode=require", "requires a valid client certificate").await;
    refused(&format!("ssl_min_protocol_version=TLSv1.3&{identity}"), "ProtocolVersion").await;
    serve("bare", "scram-sha-256");
    works("").await;
}
