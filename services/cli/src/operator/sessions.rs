//! `hearth sessions`: lists the gRPC sessions on all gateways. A tenant sees its own, and an
//! operator sees every tenant's.

use hearth_kvstore::TenantId;
use hearth_proto::v1::session_service_client::SessionServiceClient;
use hearth_proto::v1::{self, ListSessionsRequest, ListSessionsResponse, Session};
use jiff::Timestamp;
use serde_json::{Value, json};
use tonic::{Response, Status};

use super::units::{self, NONE};
use super::{Admin, connect, print};
use crate::client::{Server, explain};
use crate::table::Table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// For an operator: only this tenant's
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let is_operator = args.tenant.is_some() || args.server.operator_key.is_some();
    let mut sessions = Vec::new();
    if is_operator {
        let mut admin = connect(&args.server).await?;
        let tenants = match args.tenant {
            Some(tenant) => vec![tenant],
            None => configured_tenants(&mut admin).await?,
        };
        for tenant in tenants {
            let found = all_pages(async |page| {
                let (tenant, page) = (tenant.clone(), Some(page));
                admin.list_tenant_sessions(v1::ListTenantSessionsRequest { tenant, page }).await
            });
            sessions.extend(found.await?.into_iter().map(|found| (Some(tenant.clone()), found)));
        }
    } else {
        let mut client = SessionServiceClient::new(args.server.connect().await?);
        let found = all_pages(async |page| client.list_sessions(page).await).await?;
        sessions.extend(found.into_iter().map(|found| (None, found)));
    }

    let header = is_operator.then_some("TENANT").into_iter();
    let header = header.chain(["SESSION", "PARENT", "STATE", "TURNS", "IDLE"]);
    let mut table = Table::new(3 + usize::from(is_operator), header);
    for (tenant, session) in &sessions {
        table.push(tenant.clone().into_iter().chain(to_row(session)));
    }
    let json = json!({ "sessions": sessions.iter().map(to_json).collect::<Value>() });
    print(args.json, &json, &table.text())
}

async fn configured_tenants(admin: &mut Admin) -> anyhow::Result<Vec<String>> {
    let pool = admin.get_pool(v1::GetPoolRequest { wait_ms: 1 }).await.map_err(explain)?;
    let tenants = pool.into_inner().tenants.into_iter();
    let configured = tenants.filter(|tenant| TenantId::of(&tenant.name).0 == tenant.id);
    Ok(configured.map(|tenant| tenant.name).collect())
}

async fn all_pages(
    mut list: impl AsyncFnMut(ListSessionsRequest) -> Result<Response<ListSessionsResponse>, Status>,
) -> anyhow::Result<Vec<Session>> {
    let (mut sessions, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = ListSessionsRequest { page_token, page_size: u32::MAX };
        let page = list(request).await.map_err(explain)?.into_inner();
        sessions.extend(page.sessions);
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(sessions);
        }
    }
}

fn to_json((tenant, session): &(Option<String>, Session)) -> Value {
    json!({
        "tenant": tenant,
        "session_id": session.session_id,
        "state": state(session),
        "turns": session.turn_count,
        "active": active(session).map(|active| active.to_string()),
        "ttl_seconds": session.ttl_seconds,
        "parent_id": session.parent_id,
    })
}

fn to_row(session: &Session) -> [String; 5] {
    let idle = active(session).map(|active| Timestamp::now().duration_since(active).as_secs_f64());
    [
        session.session_id.clone(),
        Some(session.parent_id.as_str()).filter(|id| !id.is_empty()).unwrap_or(NONE).to_owned(),
        state(session).to_owned(),
        session.turn_count.to_string(),
        idle.map_or(NONE.to_owned(), |seconds| units::time(seconds.max(0.0))),
    ]
}

fn state(session: &Session) -> &'static str {
    match (session.closed, session.running_turn_id.is_empty()) {
        (true, _) => "closed",
        (false, false) => "running",
        (false, true) => "idle",
    }
}

fn active(session: &Session) -> Option<Timestamp> {
    let second = Some((session.active_unix_ms / 1000) as i64).filter(|&second| second > 0)?;
    Timestamp::from_second(second).ok()
}
