//! Bounds the memory of large requests, over HTTP and gRPC alike.
//!
//! A request is charged for its bytes as they arrive, and until its response begins or its
//! [`Receipt`] is dropped. A tenant may hold no more than it leaves free, so some room is always left
//! for another. Nothing waits for room: an unread HTTP/2 stream would stall those on its connection
//! that could free some.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::Extensions,
    middleware::Next,
    response::Response,
};
use futures::{TryStreamExt, future};
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;

use crate::{Gateway, auth::TenantName, error::Error};

/// The start of each request is free, and the limit on turns bounds those.
const FREE_BYTES: usize = 1 << 20;
/// One tenant alone gets half: eight requests of the largest size.
const ROOM_BYTES: usize = 512 << 20;
/// How long a refused body is still taken off the socket.
const DISCARD_LIMIT: Duration = Duration::from_secs(10);

/// The bytes that each tenant is charged.
#[derive(Clone, Default)]
pub struct Intake(Arc<Mutex<HashMap<TenantName, usize>>>);

/// One request's part of that.
struct Charge {
    intake: Intake,
    tenant: TenantName,
    received_bytes: usize,
    is_refused: bool,
}

/// For a handler that keeps a request past the start of its response.
#[derive(Clone)]
pub struct Receipt(Arc<Mutex<Charge>>);

struct ChargedBody {
    body: Body,
    charge: Arc<Mutex<Charge>>,
}

/// Serves a request, unless there turns out to be no room for it.
pub async fn serve(gateway: Gateway, request: Request, next: Next) -> Result<Response, Error> {
    let is_small = request.body().size_hint().upper().is_some_and(|most| most <= FREE_BYTES as u64);
    let tenant = (!is_small).then(|| TenantName::authenticate(&gateway.tenants, request.headers()));
    // The body of a caller with no key is never read.
    let Some(Ok(tenant)) = tenant else { return Ok(next.run(request).await) };

    let charge = Arc::new(Mutex::new(Charge::new(gateway.intake, tenant)));
    let mut request =
        request.map(|body| Body::new(ChargedBody { body, charge: Arc::clone(&charge) }));
    request.extensions_mut().insert(Receipt(Arc::clone(&charge)));
    let response = next.run(request).await;
    if charge.lock().is_refused { Err(no_room()) } else { Ok(response) }
}

/// Most clients read no answer until they have sent it all, and would see a broken pipe.
pub fn discard(body: Body) {
    let discard = body.into_data_stream().try_for_each(|_| future::ok(()));
    tokio::spawn(tokio::time::timeout(DISCARD_LIMIT, discard));
}

fn no_room() -> Error {
    Error::exhausted(format!(
        "too many large requests at once: a tenant's may take {} MiB of a gateway, or less while \
         others send some",
        ROOM_BYTES >> 21
    ))
}

impl Receipt {
    /// `None` if the request is charged nothing.
    pub fn of(request: &Extensions) -> Option<Self> {
        request.get::<Self>().filter(|receipt| receipt.0.lock().charged_bytes() > 0).cloned()
    }
}

impl Charge {
    fn new(intake: Intake, tenant: TenantName) -> Self {
        Self { intake, tenant, received_bytes: 0, is_refused: false }
    }

    fn charged_bytes(&self) -> usize {
        self.received_bytes.saturating_sub(FREE_BYTES)
    }

    fn add(&mut self, bytes: usize) -> Result<(), Error> {
        let more = bytes.min((self.received_bytes + bytes).saturating_sub(FREE_BYTES));
        if more > 0 {
            let mut tenants = self.intake.0.lock();
            let all = tenants.values().sum::<usize>() + more;
            let own = tenants.get(&self.tenant).unwrap_or(&0) + more;
            if own + all > ROOM_BYTES {
                self.is_refused = true;
                return Err(no_room());
            }
            tenants.insert(self.tenant.clone(), own);
        }
        self.received_bytes += bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let charged_bytes = self.charged_bytes();
        if charged_bytes > 0 {
            let mut tenants = self.intake.0.lock();
            tenants.entry(self.tenant.clone()).and_modify(|own| *own -= charged_bytes);
            tenants.retain(|_, own| *own > 0);
        }
    }
}

impl HttpBody for ChargedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
        let charged = self.charge.lock().add(data.map_or(0, Bytes::len));
        if let Err(refusal) = charged {
            discard(std::mem::take(&mut self.body));
            return Poll::Ready(Some(Err(axum::Error::new(refusal))));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_half_of_what_others_leave_and_small_requests_always_pass() {
        let intake = Intake::default();
        let fill = |tenant, mebibytes: usize| {
            let mut charge = Charge::new(intake.clone(), TenantName::unchecked(tenant));
            (0..mebibytes).try_for_each(|_| charge.add(1 << 20)).map(|()| charge)
        };
        assert!(fill("one", 258).is_err());
        let first = fill("one", 257).unwrap();
        assert!(fill("one", 1).is_ok() && fill("one", 2).is_err());
        assert!(fill("other", 129).is_ok() && fill("other", 130).is_err());
        drop(first);
        assert!(intake.0.lock().is_empty());
    }
}
