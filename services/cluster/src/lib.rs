//! What every Hearth process needs: credentials, TLS, membership, servers, telemetry and shutdown.

mod etcd;
mod membership;
mod metrics;
mod peers;
mod purges;
mod reload;
mod secret;
mod serve;
mod shutdown;
mod telemetry;
mod tenants;
mod tls;

pub use etcd::{BadEndpoint, Enrolment, Etcd, Registration, Replica, Replicas};
pub use membership::{ClusterView, Member, Membership, Role, ServedModel};
pub use metrics::AddMetric;
pub use peers::{MAX_PROMPT_BYTES, PeerChannel, Peers};
pub use purges::{Purge, Purges};
pub use reload::Reloader;
pub use secret::{ClusterSecret, WeakSecret};
pub use serve::{Listener, ServeError, serve_grpc, serve_http};
pub use shutdown::shutdown_on_signal;
pub use telemetry::{Collector, Telemetry, TelemetryConfig, TelemetryError, init_telemetry};
pub use tenants::{Access, OverRate, Quota, Rate, Tenant, Tenants, TenantsError};
pub use tls::{ClientTls, Members, Tls, TlsError, TlsFiles};
