//! Puts tool results in the order of their calls. The model sees no call ids, so only that order
//! pairs them.

use std::{collections::HashMap, mem};

use crate::{Message, Part, Role, ToolResult};

/// Puts the results that follow each reply in the order of its calls. Results with an id that the
/// reply does not have leave all of its results as they came.
pub fn order_results(messages: &mut [Message]) {
    for round in messages.chunk_by_mut(|_, next| next.role != Role::Assistant) {
        let Some((reply, answers)) = round.split_first_mut() else { continue };
        if reply.calls().nth(1).is_none() {
            continue;
        }
        let places: HashMap<_, _> = reply.calls().map(|call| call.id.as_str()).zip(0..).collect();
        let place = |result: &ToolResult| places.get(result.call_id.as_str()).copied();
        let mut slots: Vec<_> = (answers.iter_mut().flat_map(|answer| &mut answer.parts))
            .filter_map(|part| if let Part::Result(result) = part { Some(result) } else { None })
            .collect();
        if slots.iter().all(|result| place(result).is_some()) {
            let mut results: Vec<_> = slots.iter_mut().map(|slot| mem::take(*slot)).collect();
            results.sort_by_key::<Option<usize>, _>(place);
            slots.into_iter().zip(results).for_each(|(slot, result)| *slot = result);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ToolCall;

    fn round(calls: &str, results: &str) -> Vec<Message> {
        let call = |id: char| Part::Call(ToolCall { id: id.into(), ..ToolCall::default() });
        let answer = |id: char| {
            let result = ToolResult { call_id: id.into(), text: id.into(), is_error: false };
            Message::with_parts(Role::Tool, vec![Part::Result(result)])
        };
        let reply = Message::with_parts(Role::Assistant, calls.chars().map(call).collect());
        [reply].into_iter().chain(results.chars().map(answer)).collect()
    }

    #[test]
    fn results_follow_the_order_of_their_own_rounds_calls() {
        let question = vec![Message::new(Role::User, "q")];
        let history = |first, second| {
            [question.clone(), round("abc", first), round("ba", second), round("de", "ex")].concat()
        };
        let mut messages = history("cab", "ab");
        order_results(&mut messages);
        assert_eq!(messages, history("abc", "ba"));
    }
}
