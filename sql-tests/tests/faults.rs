//! Clients insert consecutive integers while projections, jobs, DDL, compaction and vacuum run, and things go wrong.
//! `HOPGATE_FAULTS` says how many, and `HOPGATE_SEED` which.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use hopgate_sql_tests::{Client, Disk, Server, Trouble, eventually};

use crate::differential::setting;
use crate::housekeeping::files;
use crate::jobs::until;
use crate::{BINARY, REQUIRED, complaint, exact, seed};

const CLIENTS: usize = 3;
const TOTALS: &str =
    "SELECT client, COUNT(*), COUNT(DISTINCT n), SUM(n), MAX(n) FROM numbers GROUP BY client ORDER BY client";
const TABLES: &str = "
    CREATE TABLE numbers (client INT, n BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
    CREATE PROJECTION totals WITH ('max-lag' = '100000 d') AS
      SELECT FLOOR(ts TO HOUR), client, COUNT(*), COUNT(DISTINCT n), SUM(n), MAX(n) FROM numbers GROUP BY 1, 2;
    CREATE TABLE counted (client INT PRIMARY KEY NOT ENFORCED, count BIGINT, total BIGINT);
    CREATE TABLE copied (client INT, n BIGINT);
    INSERT INTO numbers SELECT client, 1, NULL FROM UNNEST(ARRAY[0, 1, 2]) AS t(client);
    SET 'execution.runtime-mode' = 'streaming'; SET 'execution.checkpointing.interval' = '50 ms';
    SET 'pipeline.name' = 'count'; INSERT INTO counted SELECT client, COUNT(*), SUM(n) FROM numbers GROUP BY client;
    SET 'pipeline.name' = 'copy'; INSERT INTO copied SELECT client, n FROM numbers; RESET ALL;
    CREATE TABLE swapped AS SELECT 0 AS n; CREATE TABLE changed AS SELECT 0 AS n0; CREATE TABLE swaps (n INT)";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    PowerLoss,
    FullDisk,
    FailedCalls,
    SlowCalls,
    ClockJump,
    /// A backup is taken under the writes, and another server is made of it.
    Backup,
    DamagedProjection,
    DamagedTable,
}

const FAULTS: [Fault; 9] = [
    Fault::Kill,
    Fault::PowerLoss,
    Fault::FullDisk,
    Fault::FailedCalls,
    Fault::SlowCalls,
    Fault::ClockJump,
    Fault::Backup,
    Fault::DamagedProjection,
    Fault::DamagedTable,
];

/// Gives the last number that was acknowledged, and the last that was sent.
async fn insert(connection: Client, client: usize, mut last: u64, is_over: &AtomicBool) -> (u64, u64) {
    while !is_over.load(SeqCst) {
        let next = last + 1 + last % 4;
        let rows = (last + 1..=next).map(|n| format!("({client}, {n}, '2022-08-01 {:02}:00:00')", n * 7 % 24));
        if connection
            .try_rows(&format!("INSERT INTO numbers VALUES {}", rows.collect::<Vec<_>>().join(", ")))
            .await
            .is_err()
        {
            return (last, next);
        }
        last = next;
    }
    (last, last)
}

/// Commits transactions that replace a table, change another's columns and write to a third. Gives the number of the
/// last that was acknowledged, and of the last that was sent.
async fn swap(connection: Client, mut last: u64, is_over: &AtomicBool) -> (u64, u64) {
    while !is_over.load(SeqCst) {
        let next = last + 1;
        let sql = format!("BEGIN; CREATE TABLE next AS SELECT n + 1 AS n FROM swapped; DROP TABLE swapped; ALTER TABLE next RENAME TO swapped;
             ALTER TABLE changed ADD n{next} INT DEFAULT {next}, DROP n{last}; INSERT INTO swaps VALUES ({next}); COMMIT");
        if connection.try_rows(&sql).await.is_err() {
            return (last, next);
        }
        last = next;
    }
    (last, last)
}

/// How many of those transactions there have been. Each must be there whole or not at all.
async fn swaps(client: &Client) -> u64 {
    let count = client.run("SELECT * FROM swapped").await;
    let others =
        client.run(&format!("SELECT n{count}, * FROM changed; SELECT COUNT(*), COALESCE(MAX(n), 0) FROM swaps")).await;
    assert_eq!(others, format!("{count} {count}\n{count} {count}"));
    count.parse().unwrap()
}

async fn lasts(client: &Client) -> Vec<u64> {
    client
        .run("SELECT MAX(n) FROM numbers GROUP BY client ORDER BY client")
        .await
        .lines()
        .map(|it| it.parse().unwrap())
        .collect()
}

fn totals(lasts: &[u64], line: impl Fn(usize, u64, u64) -> String) -> String {
    lasts.iter().enumerate().map(|(client, n)| line(client, *n, n * (n + 1) / 2)).collect::<Vec<_>>().join("\n")
}

fn all_totals(lasts: &[u64]) -> String {
    totals(lasts, |client, n, sum| format!("{client} {n} {n} {sum} {n}"))
}

/// Cuts a file short, or flips one of its bits. Gives what it held.
fn damage(file: &Path, random: &mut fastrand::Rng) -> Vec<u8> {
    let sound = std::fs::read(file).unwrap();
    let (mut bytes, place) = (sound.clone(), random.usize(..sound.len()));
    if random.bool() {
        bytes.truncate(place)
    } else {
        bytes[place] ^= 1 << random.u8(..8)
    }
    std::fs::write(file, bytes).unwrap();
    sound
}

/// One of a table's data files, its last entry or checkpoint, or a position.
fn choose(table: &str, random: &mut fastrand::Rng) -> PathBuf {
    let table = Path::new(table);
    let last = |directory: &str, ending| {
        table.join(directory).exists().then(|| files(&table.join(directory), ending).into_iter().max()).flatten()
    };
    let kinds = [
        last("_delta_log", ".json"),
        last("_delta_log", ".parquet"),
        last("_hopgate", ".json"),
        random.choice(files(table, ".parquet")),
    ];
    random.choice(kinds.into_iter().flatten().collect::<Vec<_>>()).unwrap()
}

struct Trial {
    server: Server,
    disk: Disk,
    random: fastrand::Rng,
    lasts: Vec<u64>,
    /// How often each kind of damage was told of.
    found: BTreeMap<Fault, usize>,
}

impl Trial {
    async fn suffer(&mut self, fault: Fault) {
        let (is_over, client) = (AtomicBool::new(false), self.server.connect().await);
        let mut inserts = Vec::new();
        for (number, last) in self.lasts.iter().enumerate() {
            inserts.push(insert(self.server.connect().await, number, *last, &is_over));
        }
        let swapping = swap(self.server.connect().await, swaps(&client).await, &is_over);
        let (view, backup) = (self.random.u64(..), tempfile::tempdir().unwrap());
        let backup = backup.path().join("backup.tar");
        client.run(&format!("CREATE OR REPLACE VIEW latest AS SELECT '{view}'")).await;
        let strike = async {
            tokio::time::sleep(Duration::from_millis(self.random.u64(20..250))).await;
            match fault {
                Fault::Kill | Fault::PowerLoss => self.server.kill(),
                Fault::FullDisk => self.disk.set(Trouble::Full),
                Fault::FailedCalls => self.disk.set(Trouble::Failing),
                Fault::SlowCalls => self.disk.set(Trouble::Slow),
                Fault::ClockJump => {
                    self.disk.set_clock_ahead(self.random.i64(-1..2) * 10_i64.pow(self.random.u32(..9)))
                }
                Fault::Backup => assert_eq!(self.back_up(&backup).await, ""),
                Fault::DamagedProjection | Fault::DamagedTable => {}
            }
            if (Fault::FullDisk..=Fault::ClockJump).contains(&fault) {
                tokio::time::sleep(Duration::from_millis(self.random.u64(50..400))).await;
            }
            is_over.store(true, SeqCst);
        };
        let (sent, swapped, ()) = tokio::join!(futures::future::join_all(inserts), swapping, strike);
        self.disk.set(Trouble::None);
        match fault {
            Fault::Kill => self.server.resume(),
            // A transaction that the disk left half committed is completed at the next start.
            Fault::FullDisk => self.server.restart(),
            // After a sync that has failed, nothing but a restart tells what the disk has.
            Fault::PowerLoss | Fault::FailedCalls => {
                self.server.kill();
                self.disk.lose_power();
                self.server.resume();
            }
            _ => assert!(
                sent.iter().chain([&swapped]).all(|(acknowledged, sent)| acknowledged == sent),
                "an insert has failed"
            ),
        }
        let client = self.server.connect().await;
        assert_eq!(client.run("SELECT * FROM latest").await, view.to_string());
        if fault == Fault::Backup {
            let copy = crate::backup::restored(&backup);
            let client = copy.connect().await;
            let found = lasts(&client).await;
            assert!(
                found.iter().zip(&self.lasts).all(|(found, before)| found >= before),
                "{found:?} after {:?}",
                self.lasts
            );
            assert!(swaps(&client).await <= swapped.0);
            check(&client, &found).await;
        }
        self.lasts = lasts(&client).await;
        assert!(
            self.lasts.iter().zip(&sent).all(|(last, sent)| [sent.0, sent.1].contains(last)),
            "{:?} after {sent:?}",
            self.lasts
        );
        assert!([swapped.0, swapped.1].contains(&swaps(&client).await), "after {swapped:?}");
        if fault >= Fault::DamagedProjection {
            self.survive_damage(fault, client).await;
        }
    }

    async fn survive_damage(&mut self, fault: Fault, client: Client) {
        let place = if fault == Fault::DamagedTable {
            "SELECT location FROM sys.tables WHERE name = 'numbers'"
        } else {
            "SELECT location FROM sys.projections"
        };
        let directory = client.run(place).await;
        self.server.stop();
        let file = choose(&directory, &mut self.random);
        let sound = damage(&file, &mut self.random);
        self.server.resume();
        let (client, right) = (self.server.connect().await, all_totals(&self.lasts));
        if fault == Fault::DamagedProjection {
            assert_eq!(
                client.run(&format!("SET 'table.optimizer.materialization-enabled' = 'true'; {TOTALS}")).await,
                right,
                "{file:?}"
            );
            *self.found.entry(fault).or_default() += client.notices().len().min(1);
            client.run("ALTER PROJECTION totals REBUILD").await;
            // What no reader needs may be damaged with no harm, but is not to be left for the next fault.
            return drop(file.exists().then(|| std::fs::write(&file, sound)));
        }
        if client.try_rows(TOTALS).await.is_ok() {
            assert_eq!(client.run(TOTALS).await, right, "{file:?}");
        } else {
            let said = complaint(&client, TOTALS).await;
            assert!(said.contains(file.file_name().unwrap().to_str().unwrap()), "{said} for {file:?}");
            *self.found.entry(fault).or_default() += 1;
        }
        self.server.stop();
        std::fs::write(&file, sound).unwrap();
        self.server.resume();
    }

    async fn back_up(&self, file: &Path) -> String {
        let (address, file) = (self.server.http.clone(), file.to_owned());
        tokio::task::spawn_blocking(move || crate::backup::back_up(&address, &file)).await.unwrap()
    }
}

async fn check(client: &Client, lasts: &[u64]) {
    client.run("ALTER PROJECTION totals REFRESH").await;
    assert_eq!(exact(client, TOTALS).await, all_totals(lasts));
    let counts = totals(lasts, |client, n, sum| format!("{client} {n} {sum}"));
    until(client, "SELECT * FROM counted ORDER BY client", &counts).await;
    until(client, &TOTALS.replace("numbers", "copied"), &all_totals(lasts)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_or_doubled() {
    let mut server = Server::stopped(BINARY, &["serve", "--vacuum-grace", "0 s"]);
    let disk = Disk::under(&mut server);
    server.resume();
    server.connect().await.run(TABLES).await;
    let mut trial = Trial {
        server,
        disk,
        random: fastrand::Rng::with_seed(seed()),
        lasts: vec![1; CLIENTS],
        found: BTreeMap::new(),
    };
    let mut faults: Vec<_> = FAULTS.into_iter().cycle().take(setting("HOPGATE_FAULTS", 27)).collect();
    trial.random.shuffle(&mut faults);
    for (number, fault) in faults.into_iter().enumerate() {
        println!("{number}: {fault:?} at {:?}", trial.lasts);
        trial.suffer(fault).await;
        check(&trial.server.connect().await, &trial.lasts).await;
    }
    assert!(swaps(&trial.server.connect().await).await > 9);
    println!("damage was told of {:?}", trial.found);
    assert!(trial.lasts.iter().all(|last| *last > 24), "{:?}", trial.lasts);
}

#[tokio::test]
async fn a_flipped_bit_is_an_error_in_a_table_and_a_fallback_in_a_projection() {
    let mut server = crate::serve();
    let client = server.connect().await;
    client.run(&format!("{}; ALTER PROJECTION totals REFRESH", TABLES.split_once("SET").unwrap().0)).await;
    let places = client
        .run("SELECT location FROM sys.projections; SELECT location FROM sys.tables WHERE name = 'numbers'")
        .await;
    let flip = |line: usize| {
        let file = files(Path::new(places.lines().nth(line).unwrap()), ".parquet").remove(0);
        let mut bytes = std::fs::read(&file).unwrap();
        bytes[20] ^= 1;
        std::fs::write(&file, bytes).unwrap();
        file.display().to_string()
    };
    let slices = flip(0);
    server.restart();
    let client = server.connect().await;
    assert_eq!(
        client.run(&format!("SET 'table.optimizer.materialization-enabled' = 'true'; {TOTALS}")).await,
        all_totals(&[1; CLIENTS])
    );
    assert!(client.notices()[0].detail().unwrap().contains(&slices));
    assert_eq!(client.run("SELECT state FROM sys.projections").await, "failed");
    client.run("ALTER PROJECTION totals REBUILD").await;
    eventually("it serves again", async || client.try_rows(&format!("{REQUIRED}; {TOTALS}")).await.is_ok()).await;

    let rows = flip(1);
    server.restart();
    let error = server.connect().await.error("SELECT * FROM numbers").await;
    assert!(error.code().code() == "XX001" && error.message().contains(&rows), "{error:?}");
}
