//! Throwaway PostgreSQL servers on loopback, for the store's tests and benchmark and for the
//! `server` example's tests.
#![allow(dead_code)] // Each of those uses a part.

use std::{
    env, fs,
    io::Write,
    net::{TcpListener, TcpStream},
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
    thread,
    time::Duration,
};

use tokio_postgres::{Client, NoTls};

pub const PASSWORD: &str = "hunter2-s3cret";
pub const NOBODY: u32 = 65534;

static PROGRAMS: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let mut debian: Vec<_> =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().collect();
    debian.sort_by_key(|version| version.file_name().to_str()?.parse::<u32>().ok());
    variable("AGENTKIT_TEST_PG_BIN").map(PathBuf::from).or_else(|| {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .chain(debian.iter().rev().map(|version| version.path().join("bin")))
            .find(|folder| {
                ["initdb", "pg_ctl", "postgres"].iter().all(|name| folder.join(name).is_file())
            })
    })
});

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// An empty schema, for one test, on a server that the process shares.
pub struct Schema {
    pub name: String,
    /// Has the schema as its search path.
    pub url: String,
}

impl Schema {
    /// A test that calls this is marked `#[ignore = "needs PostgreSQL"]`.
    pub async fn create() -> Self {
        static SHARED: LazyLock<Server> = LazyLock::new(Server::start);
        let server = match *PROGRAMS {
            Some(_) => SHARED.url(),
            None => variable("AGENTKIT_TEST_PG_URL")
                .expect("install PostgreSQL's server, or set AGENTKIT_TEST_PG_URL"),
        };
        let name = format!("agentkit_test_{:016x}", fastrand::u64(..));
        connect(&server).await.batch_execute(&format!("CREATE SCHEMA {name}")).await.unwrap();
        let separator = if server.contains('?') { '&' } else { '?' };
        Self { url: format!("{server}{separator}options=-csearch_path%3D{name}"), name }
    }
}

/// A plain client, to look at or damage what a store wrote.
pub async fn connect(url: &str) -> Client {
    let (client, socket) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(socket);
    client
}

/// Who runs the server, which refuses to run as root.
#[derive(Clone, Copy, PartialEq)]
enum User {
    Current,
    Nobody,
    /// Root under another id, for an installation in root's home, which others cannot enter.
    Namespaced,
}

impl User {
    fn choose(own_folder: &Path, programs: &Path) -> Self {
        if fs::metadata(own_folder).unwrap().uid() != 0 {
            Self::Current
        } else if Self::Nobody.command(&programs.join("initdb")).arg("-V").output().is_ok() {
            Self::Nobody
        } else {
            Self::Namespaced
        }
    }

    fn command(self, program: &Path) -> Command {
        let mut command = Command::new(program);
        if self == Self::Nobody {
            command.uid(NOBODY).gid(NOBODY);
        } else if self == Self::Namespaced {
            command = Command::new("unshare");
            command
                .arg(format!("--map-user={NOBODY}"))
                .arg(format!("--map-group={NOBODY}"))
                .arg(program);
        }
        command
    }

    fn own(self, path: &Path) {
        if self == Self::Nobody {
            chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }
}

/// A server of one's own. It stops and its files go when it is dropped or this process ends.
pub struct Server {
    pub port: u16,
    pub folder: PathBuf,
    user: User,
    janitor: Child,
}

impl Server {
    /// A test that calls this is marked `#[ignore = "needs a PostgreSQL installation"]`.
    pub fn start() -> Self {
        Self::start_with(|server| {
            server.put("password", PASSWORD.as_bytes());
            let initdb =
                "-D data -U agentkit --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N";
            server.run("initdb", initdb).unwrap();
            server.configure("listen_addresses = '127.0.0.1'\nunix_socket_directories = ''");
            server.configure("max_connections = 200\nshared_buffers = 64MB");
        })
    }

    /// Another server, which replicates this one.
    pub fn standby(&self) -> Self {
        let copy = format!("-D data -R -N -c fast -d {}", self.url());
        Self::start_with(|standby| standby.run("pg_basebackup", &copy).unwrap())
    }

    fn start_with(make_data: impl FnOnce(&Self)) -> Self {
        let programs =
            PROGRAMS.as_ref().expect("install PostgreSQL's server, or set AGENTKIT_TEST_PG_BIN");
        let folder = tempfile::Builder::new().prefix("agentkit-pg-").tempdir().unwrap().keep();
        let user = User::choose(&folder, programs);
        user.own(&folder);
        // Its input closes however this process ends, which no destructor can promise.
        let mut janitor = user.command(Path::new("sh"));
        janitor.args(["-c", r#"read -r _; "$0" stop -D data -m immediate; rm -rf "$1""#]);
        janitor.arg(programs.join("pg_ctl")).arg(&folder).current_dir(&folder).process_group(0);
        janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut server = Self { port: 0, folder, user, janitor: janitor.spawn().unwrap() };

        make_data(&server);
        // Another process may take the port between our look and the server's start.
        let started = (0..5).any(|_| {
            server.port = free_port();
            server.try_start()
        });
        assert!(started, "PostgreSQL did not start:\n{}", server.log());
        server
    }

    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    /// The URL of a server, or of something in front of one, on `port`.
    pub fn url_at(port: u16) -> String {
        format!("postgres://agentkit:{PASSWORD}@127.0.0.1:{port}/postgres")
    }

    /// A test that calls this is marked `#[ignore = "needs PgBouncer"]`.
    pub fn pgbouncer(&self, settings: &str) -> PgBouncer {
        let port = free_port();
        let configuration = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\npool_mode = transaction\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\n{settings}\n",
            self.port
        );
        self.put("pgbouncer.ini", configuration.as_bytes());
        self.put("users", format!("\"agentkit\" \"{PASSWORD}\"\n").as_bytes());
        let mut janitor = self.user.command(Path::new("sh"));
        janitor
            .args(["-c", "PATH=$PATH:/usr/sbin pgbouncer -q pgbouncer.ini & read -r _; kill $!"]);
        let janitor = janitor.current_dir(&self.folder).stdin(Stdio::piped()).spawn().unwrap();
        let pooler = PgBouncer { url: Self::url_at(port), janitor };
        let listens = (0..600).any(|_| {
            thread::sleep(Duration::from_millis(50));
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        assert!(listens, "PgBouncer did not start; is it installed?");
        pooler
    }

    /// Ends the server without a checkpoint, as a crash would.
    pub fn crash(&self) {
        self.run("pg_ctl", "stop -D data -m immediate").unwrap();
    }

    pub fn start_again(&self) {
        let started = (0..20).any(|attempt| {
            thread::sleep(Duration::from_millis(100) * attempt);
            self.try_start()
        });
        assert!(started, "PostgreSQL did not start again:\n{}", self.log());
    }

    /// Adds settings for the next start.
    pub fn configure(&self, lines: &str) {
        let path = self.folder.join("data/postgresql.conf");
        writeln!(fs::File::options().append(true).open(path).unwrap(), "{lines}").unwrap();
    }

    /// Writes a file that only the server can read. Its data are under `data/`.
    pub fn put(&self, name: &str, content: &[u8]) {
        let path = self.folder.join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        self.user.own(&path);
    }

    pub fn program(name: &str) -> PathBuf {
        // The folder on PATH may hold links to only some of the programs.
        let initdb = PROGRAMS.as_ref().unwrap().join("initdb");
        initdb.canonicalize().unwrap_or(initdb).with_file_name(name)
    }

    fn try_start(&self) -> bool {
        self.run("pg_ctl", &format!("start -D data -l log -w -t 120 -o -p{}", self.port)).is_ok()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    fn run(&self, program: &str, arguments: &str) -> Result<(), String> {
        let mut command = self.user.command(&Self::program(program));
        command.args(arguments.split(' ')).current_dir(&self.folder).env("LC_ALL", "C");
        let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
        let failure = || format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.status.success().then_some(()).ok_or_else(failure)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the janitor's input first.
        let _ = self.janitor.wait();
    }
}

/// A pooler in transaction mode. It stops when it is dropped or this process ends.
pub struct PgBouncer {
    pub url: String,
    janitor: Child,
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.janitor.wait();
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
