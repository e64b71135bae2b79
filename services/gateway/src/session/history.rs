//! A session's log, read as a conversation for the model or as pages for a client.

use hearth_context::{Conversation, Day, Message, Part, Renderer, Role, Section, Token};
use hearth_proto::v1::{self, part::Kind};
use prost::Message as _;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{
    prefix::{SYSTEM_SECTION, Told},
    results, wire,
};
use crate::{
    error::Error,
    store::{Store, Stored, TurnIndex, TurnRecord, from_json},
};

/// Well under the 4 MiB that gRPC clients accept by default.
const PAGE_BYTES: usize = 1 << 20;
/// Just under those 4 MiB, for a page that holds a single turn.
const LARGEST_PAGE_BYTES: usize = (4 << 20) - 64;

/// What stands before the first message, as the model sees it.
pub fn opening(store: &Store, session: &Stored) -> Result<Conversation, Error> {
    let opening = store.opening(session)?;
    let mut conversation = Conversation::default();
    if !opening.conversation.is_empty() {
        conversation = from_json(&opening.conversation)?;
    } else if !opening.system_prompt.is_empty() {
        let name = SYSTEM_SECTION.to_owned();
        conversation.system.push(Section { name, text: opening.system_prompt, is_static: false });
    }
    conversation.latches.day = Some(Told::read(&session.head, Day::today())?.first_day);
    Ok(conversation)
}

/// A turn's request and its reply.
pub fn messages(renderer: &Renderer, turn: TurnRecord) -> Result<Vec<Message>, Error> {
    let mut messages = wire::messages(&turn.request.messages)?;
    if let Some(last) = messages.last_mut().filter(|_| !turn.notices.is_empty()) {
        last.notices = from_json(&turn.notices)?;
    }
    messages.push(reply(renderer, turn)?);
    Ok(messages)
}

fn reply(renderer: &Renderer, turn: TurnRecord) -> Result<Message, Error> {
    let spelled = turn.spelling.unwrap_or_else(|| xxh3_64(turn.reply.as_bytes()));
    let parts = match turn.spelling {
        Some(_) => wire::parts(&turn.result.parts)?,
        None => vec![Part::Text(turn.reply)],
    };
    if turn.generated.is_empty() || spelling(renderer, &turn.generated) != spelled {
        return Ok(Message::with_parts(Role::Assistant, parts));
    }
    Ok(Message::reply(parts, turn.generated))
}

/// The xxh3 of what `tokens` spell in this model's vocabulary.
pub fn spelling(renderer: &Renderer, tokens: &[Token]) -> u64 {
    let mut hasher = Xxh3Default::new();
    tokens.iter().for_each(|&token| hasher.update(renderer.token_bytes(token)));
    hasher.digest()
}

/// The page that `request` asks for. Unless the session has ended there, it holds at least one turn.
pub fn page(
    store: &Store,
    session: &Stored,
    described: v1::Session,
    request: &v1::GetSessionRequest,
) -> Result<v1::GetSessionResponse, Error> {
    let first = match request.page_token.as_str() {
        "" => Some(0),
        token => token.parse().ok().filter(|&first| first <= session.turn_count),
    };
    let first =
        first.ok_or_else(|| Error::Invalid("`page_token` is not from this session".to_owned()))?;
    let most_turns = if request.page_size == 0 { u32::MAX } else { request.page_size };

    let mut page = v1::GetSessionResponse::default();
    let mut bytes = described.encoded_len();
    for index in first..session.turn_count {
        let mut turn = describe(store.turn(session, TurnIndex(index))?);
        let most_bytes = LARGEST_PAGE_BYTES.saturating_sub(described.encoded_len());
        results::omit_longest(&mut turn, index, most_bytes);
        bytes += turn.encoded_len();
        if index > first && (bytes > PAGE_BYTES || index - first == most_turns) {
            page.next_page_token = index.to_string();
            break;
        }
        page.turns.push(turn);
    }
    page.session = Some(described);
    Ok(page)
}

pub fn describe(TurnRecord { request, mut reply, result, .. }: TurnRecord) -> v1::Turn {
    for part in &result.parts {
        if let Some(Kind::Text(text)) = &part.kind {
            reply += text;
        }
    }
    let v1::SendTurnRequest { turn_id, messages, mut attachments, restored_files, .. } = request;
    attachments.extend(restored_files);
    v1::Turn { turn_id, messages, attachments, reply, result: Some(result), omitted: Vec::new() }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::{
        auth::TenantName,
        store::{Head, SessionKey},
    };

    #[test]
    fn pages_end_by_size_and_hold_every_turn_once() {
        let dir = TempDir::new().unwrap();
        let replies = [400, 400, 400, 1500, 1].map(|kibibytes| "x".repeat(kibibytes << 10));
        let store = Store::open(dir.path()).unwrap();
        let key = SessionKey { tenant: TenantName::unchecked("acme"), session_id: "a".into() };
        let mut session = Stored { key, head: Head::default(), turn_count: 0 };
        for reply in &replies {
            let record = TurnRecord { reply: reply.clone(), ..Default::default() };
            store.append_turn(&session, &Default::default(), &record, &Default::default()).unwrap();
            session.turn_count += 1;
        }

        let mut request = v1::GetSessionRequest::default();
        let (mut sizes, mut read) = (Vec::new(), Vec::new());
        while sizes.is_empty() || !request.page_token.is_empty() {
            let page = page(&store, &session, v1::Session::default(), &request).unwrap();
            request.page_token = page.next_page_token;
            sizes.push(page.turns.len());
            read.extend(page.turns.into_iter().map(|turn| turn.reply));
        }
        assert_eq!(sizes, [2, 1, 1, 1]);
        assert!(read == replies);
    }
}
