//! A cluster in which clients, members and etcd all speak TLS.

use std::{fs, net::Ipv4Addr, path::Path};

use hearth_cluster::{ClusterSecret, Members, Peers, Tls, TlsFiles};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    access::mount,
    cluster::{Cluster, placements},
    etcd::{EtcdServer, lasting_address_on},
    server::{Server, Site, error_of, eventually, hearth, output_of},
};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Mounts `cert` and `key` for `name` in `folder`, and `trusted` as `ca`.
    fn issue(&self, folder: &Path, name: &str, trusted: &[&Self]) {
        let (mut params, key) =
            (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate());
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = key.unwrap();
        let cert = params.signed_by(&key, &self.0).unwrap().pem().replace('\n', "\r\n");
        let ca: String = trusted.iter().map(|authority| authority.0.pem()).collect();
        mount(folder, &[("cert", &cert), ("key", &key.serialize_pem()), ("ca", &ca)]);
    }
}

/// `prefix` and each of `files`, as flags for those files in `folder`.
fn flags(prefix: &str, folder: &Path, files: &[&str]) -> Vec<String> {
    files.iter().map(|file| format!("{prefix}-{file}={}", folder.join(file).display())).collect()
}

/// Whether a new connection with the certificate in `folder` is served on the internal port.
async fn is_member(server: &Server, folder: Option<&Path>) -> bool {
    let tls = folder.map(|folder| {
        let members = Some(Members { ca: folder.join("ca"), name: "hearth".into() });
        Tls::watch(TlsFiles { cert: folder.join("cert"), key: folder.join("key"), members })
            .unwrap()
    });
    let channel = Peers::new(ClusterSecret::none()).with_tls(tls).channel(server.address("listen"));
    HealthClient::new(channel.unwrap()).check(HealthCheckRequest::default()).await.is_ok()
}

async fn status_of(url: String, trusted: &Authority) -> Option<u16> {
    let root = reqwest::Certificate::from_pem(trusted.0.pem().as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap();
    Some(client.get(url).send().await.ok()?.status().as_u16())
}

#[tokio::test]
async fn a_turn_is_served_over_tls_throughout_and_certificates_are_renewed_in_place() {
    let site = Site::shared().await;
    let [first, second] = ["first", "second"].map(Authority::new);
    let [public, member, store, stranger] =
        ["public", "member", "store", "stranger"].map(|name| site.path(name));
    first.issue(&public, "127.0.0.1", &[&first]);
    first.issue(&member, "hearth", &[&first]);
    first.issue(&store, "127.0.0.2", &[&first, &second]);
    second.issue(&stranger, "hearth", &[&first, &second]);
    let cluster = Cluster::simulated_around(&site, EtcdServer::start_with_tls(&store).await);

    let inner = flags("--cluster-tls", &member, &["cert", "key", "ca"]);
    let inner: Vec<_> = inner.iter().map(String::as_str).collect();
    let mut outer = cluster.command(&["gateway", "--metrics", "127.0.0.1:0"], &inner);
    outer.args(flags("--tls", &public, &["cert", "key"]));
    let address = lasting_address_on(Ipv4Addr::LOCALHOST).to_string();
    let (gateway, scheduler, worker) = tokio::join!(
        Server::start(outer),
        cluster.scheduler(&inner),
        Server::start(cluster.command(&["worker", "--listen", &address], &inner)),
    );
    let plain = |path| status_of(format!("http://{}{path}", gateway.address("metrics")), &first);
    let secure = |path, trusted| status_of(format!("https://{}{path}", gateway.http), trusted);
    eventually("it is ready", async || plain("/readyz").await == Some(200)).await;
    assert_eq!((plain("/metrics").await, plain("/v1/models").await), (Some(200), Some(404)));
    // A client that says nothing holds up no other.
    let _silent = tokio::net::TcpStream::connect(&gateway.http).await.unwrap();
    assert_eq!(secure("/v1/models", &first).await, Some(200));
    assert_eq!(secure("/metrics", &first).await, Some(404));
    assert_eq!(status_of(format!("http://{}/v1/models", gateway.http), &first).await, None);

    let chat = |flags: &[String]| {
        let mut command =
            hearth(&["chat", "--json", "--max-tokens=2", "--endpoint", &gateway.grpc]);
        command.args(flags);
        command
    };
    let trusting = flags("--tls", &public, &["ca"]);
    assert!(output_of(chat(&trusting), "Hi\n").await.contains("\"output_tokens\":2"));
    assert_eq!(placements(&gateway, "decode"), [worker.address("listen")]);
    assert!(error_of(chat(&[])).await.contains(&gateway.grpc));

    for server in [&gateway, &scheduler, &worker] {
        assert!(is_member(server, Some(&member)).await);
        assert!(!is_member(server, Some(&stranger)).await && !is_member(server, None).await);
    }
    let anonymous = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(first.0.pem()));
    let endpoint = Endpoint::from_shared(format!("https://{}", worker.address("listen"))).unwrap();
    let channel = endpoint.tls_config(anonymous.domain_name("hearth")).unwrap().connect_lazy();
    let mut health = HealthClient::with_interceptor(channel, ClusterSecret::none());
    health.check(HealthCheckRequest::default()).await.unwrap_err();
    let mut doctor = cluster.command(&["doctor"], &[]);
    doctor.args(flags("--etcd", &member, &["ca"]));
    assert!(error_of(doctor).await.contains("checks failed"), "etcd wants no certificate");
    assert!(output_of(cluster.command(&["doctor"], &inner), "").await.contains("has a leader"));

    fs::write(public.join("key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    first.issue(&member, "misnamed", &[&first]);
    gateway.logged("it is not a usable key").await;
    worker.logged("members would refuse it").await;
    assert_eq!(secure("/v1/models", &first).await, Some(200));

    second.issue(&public, "127.0.0.1", &[&second]);
    second.issue(&member, "hearth", &[&first, &second]);
    eventually("it is renewed", async || secure("/v1/models", &second).await == Some(200)).await;
    gateway.logged("reloaded the cluster certificates").await;
    // Only the gateway's new certificate gets it into a worker that trusts the second authority alone.
    worker.kill().await;
    second.issue(&stranger, "hearth", &[&second]);
    let mut successor = cluster.command(&["worker", "--listen", &address], &[]);
    successor.args(flags("--cluster-tls", &stranger, &["cert", "key", "ca"]));
    successor.args(flags("--etcd", &store, &["ca"]));
    let _successor = Server::start(successor).await;
    eventually("it is ready", async || plain("/readyz").await == Some(200)).await;
    assert!(output_of(chat(&trusting), "Hi\n").await.contains("\"output_tokens\":2"));
}
