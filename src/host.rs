//! Runs parts in this process until it is told to stop.

use std::time::Duration;

use rowbus_net::{Address, CancellationToken, Context, Port, Reporter};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::config::{Config, Part, RELAY, Role, SNAPSHOT};
use crate::console;
use crate::failure::Failure;

/// After this a part is abandoned, which is as safe as killing it.
const STOP_WITHIN: Duration = Duration::from_secs(5);

/// Runs every part of the file, or only one.
pub async fn run(config: Config, only: Option<&str>) -> Result<(), Failure> {
    if let Some(name) = only {
        config.part(name)?;
    }
    let host = Host::start(config, only)?;
    host.run_until(std::future::pending()).await
}

pub struct Host {
    parts: JoinSet<Result<(), Failure>>,
    /// Each with the address at which it is called.
    pub reporters: Vec<(Reporter, Address)>,
    shutdown: CancellationToken,
    signals: [Signal; 2],
}

impl Host {
    /// Nothing is changed until every port is bound.
    pub fn start(mut config: Config, only: Option<&str>) -> Result<Self, Failure> {
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let signals = [terminate.map_err(Failure::no)?, interrupt.map_err(Failure::no)?];

        let is_here = |part: &Part| only.is_none_or(|name| name == part.name);
        let mut ports = Vec::new();
        for part in config.parts.iter_mut().filter(|part| is_here(part)) {
            let port = Port::bind(&part.listen, config.access.clone())
                .map_err(|why| Failure::Usage(format!("{}: {why}", part.name)))?;
            if part.listen.port() == 0 {
                part.listen = port.address().clone();
            }
            ports.push(port);
        }
        prepare_secret(&config).map_err(Failure::Usage)?;

        let (local_relay, local_snapshot) = (config.address(RELAY), config.address(SNAPSHOT));
        let mut host =
            Self { parts: JoinSet::new(), reporters: Vec::new(), shutdown: CancellationToken::new(), signals };
        for (part, port) in config.parts.into_iter().filter(is_here).zip(ports) {
            let context = Context {
                bus: config.name.clone(),
                folder: config.folder.clone(),
                reporter: Reporter::new(&part.name),
                shutdown: host.shutdown.clone(),
                local_relay: local_relay.clone(),
                local_snapshot: local_snapshot.clone(),
                port,
            };
            tracing::info!(part = %part.name, bus = %config.name, listen = %part.listen, "starting");
            host.reporters.push((context.reporter.clone(), part.listen.local()));
            host.parts.spawn(run_part(part, context));
        }
        Ok(host)
    }

    /// Stops the parts when `goal` is reached or fails, at a signal, or when one of them cannot run at all.
    pub async fn run_until(mut self, goal: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
        let outcome = tokio::select! {
            outcome = goal => outcome,
            () = signalled(&mut self.signals) => Ok(()),
            Some(ended) = self.parts.join_next() => ended.unwrap_or_else(|panic| Err(Failure::no(panic))),
            never = console::show_copies(&self.reporters) => match never {},
        };
        tracing::info!("stopping");
        self.shutdown.cancel();
        let stopped = async { while self.parts.join_next().await.is_some() {} };
        tokio::select! {
            () = stopped => {}
            () = signalled(&mut self.signals) => {}
            () = tokio::time::sleep(STOP_WITHIN) => tracing::warn!("stopped without waiting for work in progress"),
        }
        outcome
    }
}

fn prepare_secret(config: &Config) -> Result<(), String> {
    let secret = config.access.secret();
    if config.is_all_loopback() {
        secret.create_if_missing()?;
        return secret.check();
    }
    secret
        .check()
        .map_err(|why| format!("{why}. Every host of a bus needs the same one: `openssl rand -hex 32` makes one"))
}

async fn run_part(Part { name, role, .. }: Part, context: Context) -> Result<(), Failure> {
    let outcome = match role {
        Role::Relay(config) => rowbus_relay::run(*config, context).await,
        Role::Snapshot(config) => rowbus_snapshot::run(*config, context).await,
        Role::Replicator(config) => {
            // So that the lag grows even if it never hears from an upstream.
            context.reporter.set_lag(Duration::ZERO);
            rowbus_replicator::run(name.clone(), *config, context).await
        }
    };
    outcome.map_err(|fault| Failure::no(fault.during(name)))
}

async fn signalled([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}
