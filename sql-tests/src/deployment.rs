//! The roles as separate processes on loopback.

use crate::Server;

/// A scheduler and two workers.
pub struct Ballista {
    pub workers: [Server; 2],
    pub scheduler: Server,
    pub url: String,
}

fn start(binary: &str, arguments: &[&str], variables: &[(&'static str, String)]) -> Server {
    let mut server = Server::stopped(binary, arguments);
    server.variables.extend(variables.iter().cloned());
    server.resume();
    server
}

impl Ballista {
    pub fn start(binary: &str, variables: &[(&'static str, String)]) -> Self {
        let scheduler = start(binary, &["scheduler"], variables);
        let url = format!("http://127.0.0.1:{}", scheduler.port);
        Self { workers: [(); 2].map(|()| start(binary, &["worker", "--scheduler", &url], variables)), scheduler, url }
    }

    /// How many tasks each worker has begun.
    pub async fn tasks(&self) -> [u64; 2] {
        let (http, mut counts) = (reqwest::Client::builder().no_proxy().build().unwrap(), [0; 2]);
        for (worker, count) in self.workers.iter().zip(&mut counts) {
            let text = http.get(format!("{}/metrics", worker.http)).send().await.unwrap().text().await.unwrap();
            *count =
                text.lines().find_map(|it| it.strip_prefix("hopgate_worker_tasks_total ")).unwrap().parse().unwrap();
        }
        counts
    }
}

/// A manager, two gateways and two executors, each with a data directory of its own.
pub struct Deployment {
    pub gateways: [Server; 2],
    pub executors: [Server; 2],
    pub manager: Server,
}

impl Deployment {
    pub const SECRET: &str = "sixteen-characters-or-more";

    /// All have the `variables`, which may give any flag.
    pub fn start(binary: &str, variables: &[(&'static str, String)]) -> Self {
        let variables = [&[("HOPGATE_CLUSTER_SECRET", Self::SECRET.into())], variables].concat();
        let manager = start(binary, &["manager"], &variables);
        let two = |role| [(); 2].map(|()| start(binary, &[role, "--manager", &manager.http], &variables));
        Self { gateways: two("gateway"), executors: two("executor"), manager }
    }

    /// The executor of a name in `sys.projections` or `sys.jobs`.
    pub fn executor(&mut self, name: &str) -> &mut Server {
        self.executors
            .iter_mut()
            .find(|it| name.ends_with(&format!("/{}", it.process_id())))
            .expect("an executor holds it")
    }
}
