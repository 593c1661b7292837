//! A PostgreSQL URL leads where it leads `psql`.

use std::{net::TcpListener, process::Command};

use crate::{
    database::{Database, append, key},
    postgres_server::{PASSWORD, Server},
};

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn the_store_writes_where_psql_reads() {
    let server = Server::start();
    let (port, socket) = (server.port, server.folder.display().to_string());
    server.configure(&format!("unix_socket_directories = '{socket}'"));
    server.crash();
    server.start_again();
    Database::at(server.url()).execute("CREATE DATABASE other").await;
    // Stands for a second server, which no URL here may reach.
    let wrong_server = TcpListener::bind("127.0.0.1:0").unwrap();
    wrong_server.set_nonblocking(true).unwrap();
    let wrong = wrong_server.local_addr().unwrap().port();

    let (login, base) = (format!("postgres://agentkit:{PASSWORD}"), server.url());
    let mut urls = vec![
        format!("{login}@127.0.0.1:{wrong}/postgres?host=localhost&port={port}"),
        format!("{login}@127.0.0.1:{wrong}/postgres?port={port}"),
        format!("{login}@127.0.0.1/postgres?port={wrong}&port={port}"),
        format!("{login}@127.0.0.2:{port}/postgres?host=127.0.0.1"),
        format!("{login}@[::1]:{port}/postgres?%68ost=127.0.0.1"),
        format!("{login}@:{port}/postgres?hostaddr=127.0.0.1"),
        format!("{login}@/postgres?host=127.0.0.2,127.0.0.1&port={port}"),
        format!("{login}@127.0.0.2:{port},127.0.0.1:{port}/postgres"),
        format!("{login}@127.0.0.1:{wrong}/postgres?host={socket}&port={port}&sslmode=require"),
        format!("{login}@{}:{port}/postgres?sslmode=verify-full", socket.replace('/', "%2F")),
        format!("postgres://a:b@127.0.0.1:{port}/c?user=agentkit&password={PASSWORD}&dbname=other"),
    ];
    let accepted = "sslmode=allow ssl=true&sslmode=disable gssencmode=disable sslsni=1 \
                    client_encoding=UTF8 keepalives_count=3 target_session_attrs=primary \
                    fallback_application_name=a%26b sslcompression=0 \
                    ssl_min_protocol_version=TLSv1.2";
    urls.extend(accepted.split(' ').map(|query| format!("{base}?{query}")));

    for (index, url) in urls.iter().enumerate() {
        let store = agentkit_store::open(url).await.expect(url);
        store.write(&key(&index.to_string()), append(&["x"])).await.expect(url);
        let query = format!("SELECT count(*) FROM agentkit_sessions WHERE session_id = '{index}'");
        let mut psql = Command::new(Server::program("psql"));
        let output = psql.args(["-XAtw", "-c", &query, url]).output().unwrap();
        assert_eq!(output.stdout, b"1\n", "{url}: {output:?}");
    }
    assert!(wrong_server.accept().is_err());
}
