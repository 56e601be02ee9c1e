//! Passwords and TLS on both ports, and the secrets that must not be shown.

use hopgate_manager::ClientError;
use hopgate_sql_tests::{Client, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rest::Http;
use crate::{BINARY, serve, serve_secured};

async fn refusal(server: &Server, role: &str, password: &str) -> String {
    server.log_in(role, password).await.err().expect("it was let in").code().unwrap().code().into()
}

#[tokio::test]
async fn both_ports_ask_for_the_password() {
    let server = serve_secured();
    let admin = server.log_in("admin", Server::PASSWORD).await.unwrap();
    admin.run("CREATE USER ann PASSWORD 'one'; CREATE ROLE team PASSWORD 'two'; CREATE USER bare").await;
    assert_eq!(server.log_in("ann", "one").await.unwrap().run("SELECT current_user").await, "ann");
    assert_eq!(Http::new(&server, "ann", "one").get("/tables").await.0, 200);
    for (role, password, state) in [
        ("ann", "two", "28P01"),
        ("nobody", "one", "28P01"),
        ("bare", "x", "28P01"),
        ("public", "x", "28P01"),
        ("team", "two", "28000"),
    ] {
        assert_eq!(refusal(&server, role, password).await, state, "{role}");
        assert_eq!(Http::new(&server, role, password).get("/tables").await.0, 401, "{role}");
    }

    let http = Http::new(&server, "", "").client;
    let anonymous = http.get(format!("{}/api/v1/projections", server.http)).send().await.unwrap();
    assert!(anonymous.headers()["www-authenticate"].to_str().unwrap().starts_with("Basic "));
    assert_eq!(http.get(format!("{}/health", server.http)).send().await.unwrap().status(), 200);
    let request = || http.get(format!("{}/api/v1/tables", server.http)).basic_auth("ann", Some("one"));
    assert_eq!(request().header("host", "db.example.com").send().await.unwrap().status(), 200);
    assert_eq!(request().header("origin", "https://example.com").send().await.unwrap().status(), 403);

    let api = hopgate_manager::Client::new(&server.http)
        .unwrap()
        .trusting(&std::fs::read(server.authority()).unwrap())
        .unwrap();
    assert!(matches!(api.list().await, Err(ClientError::Refused(problem)) if problem.status == 401));
    assert_eq!(api.with_login("ann", "one").list().await.unwrap(), []);
}

#[test]
fn a_login_is_bound_to_the_certificate_unless_the_client_declines() {
    if !crate::drivers::has_psql() {
        return;
    }
    let server = serve_secured();
    for binding in ["require", "disable"] {
        let log_in = |more| server.psql(&["-At", "-d", &format!("channel_binding={binding} {more}"), "-c", "SELECT 1"]);
        assert_eq!(log_in(""), ("1\n".into(), String::new()));
        assert!(log_in("password=wrong").1.contains("password authentication failed"));
    }
}

#[tokio::test]
async fn with_a_certificate_nothing_is_served_in_plain_text() {
    let server = serve_secured();
    let error = Client::connect(server.port, "").await.err().unwrap();
    assert_eq!(error.as_db_error().unwrap().message(), "this server requires TLS");
    assert!(
        Http::new(&server, "", "").client.get(server.http.replace("https", "http") + "/health").send().await.is_err()
    );

    // A statement that comes along with the request for TLS is not taken for an encrypted one.
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", server.port)).await.unwrap();
    socket
        .write_all(&[&[0, 0, 0, 8, 4, 210, 22, 47][..], &crate::wire::frame(b'Q', b"SELECT 1\0")].concat())
        .await
        .unwrap();
    assert_eq!(socket.read_u8().await.unwrap(), b'E');
}

#[tokio::test]
async fn passwords_are_stored_and_the_variable_resets_the_admins() {
    let mut server = serve();
    let guest = server.connect().await;
    guest.run("CREATE USER ann PASSWORD 'one'").await;
    assert_eq!(guest.notices()[0].message(), "the server does not ask for passwords");
    guest.run("ALTER ROLE admin PASSWORD 'first'").await;
    assert_eq!(guest.state("CREATE ROLE late").await, "42501", "a name that is no role's has lost its rights");

    server.restart();
    assert_eq!(refusal(&server, "test", "x").await, "28P01");
    let admin = server.log_in("admin", "first").await.unwrap();
    for sql in ["ALTER ROLE admin PASSWORD NULL", "ALTER ROLE admin NOSUPERUSER", "ALTER ROLE ann PASSWORD ''"] {
        assert_eq!(admin.state(sql).await, "22023");
    }
    // The verifier of "pencil" in RFC 7677.
    let verifier = "SCRAM-SHA-256$4096:W22ZaJ0SNY7soEsUEjb6gQ==$WG5d8oPm3OtcPnkdi4Uo7BkeZkBFzpcXkuLmtbsT4qY=:\
        wfPLwcE6nTWhTAmQ7tl2KeoiWGPlZqQxSrmfPwDl2dU=";
    server.log_in("ann", "one").await.unwrap().run(&format!("ALTER USER CURRENT_USER PASSWORD '{verifier}'")).await;

    server.variables.push(("HOPGATE_ADMIN_PASSWORD", "second".into()));
    server.restart();
    assert_eq!([refusal(&server, "admin", "first").await, refusal(&server, "ann", "one").await], ["28P01"; 2]);
    let ann = server.log_in("ann", "pencil").await.unwrap();
    server.log_in("admin", "second").await.unwrap().run("DROP ROLE ann").await;
    assert!(ann.try_rows("SELECT 1").await.is_err(), "the dropped role is still connected");
}

#[tokio::test]
async fn secrets_are_in_no_log_table_file_or_answer() {
    let mut server = Server::stopped(BINARY, &["serve"]).secured();
    server.variables.push(("HOPGATE_LOG", "hopgate=trace".into()));
    server.resume();
    let (admin, api) =
        (server.log_in("admin", Server::PASSWORD).await.unwrap(), Http::new(&server, "admin", Server::PASSWORD));
    admin.run("CREATE USER ann PASSWORD 'hush-1'; ALTER ROLE ann WITH ENCRYPTED PASSWORD /* new */ $$hush-2$$").await;
    let mut shown = format!("{:?}", api.run("ALTER ROLE ann PASSWORD E'hush-3'").await);
    for sql in [
        "ALTER ROLE nobody PASSWORD 'hush-4'",
        "ALTER ROLE ann PASSWORD \"hush-5\"",
        "CREATE TABLE t (n INT) WITH ('connector' = 'jdbc', 'url' = 'jdbc:mysql://me:hush-6@db/x', 'password' = 'hush-7')",
        "CREATE TABLE t (n INT) WITH ('connector' = 'kafka', 'properties.sasl.jaas.config' = 'hush-8')",
        "CREATE TABLE t (n INT) WITH ('connector' = 'kafka', 'properties.sasl.oauthbearer.config' = 'hush-11')",
        "CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = 's3://me:hush-9@bucket/x')",
    ] {
        shown += &admin.error(sql).await.to_string();
    }
    assert!(server.log_in("ann", "hush-10").await.is_err());
    shown += &admin.run("SELECT * FROM sys.queries; SELECT * FROM pg_roles; SELECT * FROM pg_stat_activity").await;
    shown += &api.get("/queries").await.1.to_string();
    assert!(
        shown.contains("CREATE USER ann PASSWORD '******'") && shown.contains("'jdbc:mysql://******@db/x'"),
        "{shown}"
    );
    server.stop();

    let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned();
    let (log, catalog) = (read(server.directory().join("log")), read(server.data_dir().join("catalog/db")));
    assert!(log.contains("CREATE USER ann") && catalog.contains("SCRAM-SHA-256$4096:"));
    for text in [shown, log, catalog] {
        assert_eq!(text.lines().find(|line| line.contains("hush") || line.contains("battery")), None);
    }
}
