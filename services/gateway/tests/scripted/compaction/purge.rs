//! A purge takes the views that the gateway keeps of HTTP conversations.

use serde_json::json;

use super::*;
use crate::http::client;

/// Sends a history that is due for a summary, and returns the prompt that the reply is written from.
async fn prompt_with(rig: &mut Rig, notes: &str) -> String {
    let message = |role, text: &str| json!({ "role": role, "content": text });
    let mut messages = Vec::new();
    for _ in 0..8 {
        messages.extend([message("user", "q"), message("assistant", &"long ".repeat(420))]);
    }
    messages.push(message("user", "And now?"));
    let edits = json!({ "edits": [{ "type": "compact_20260112" }] });
    let body = json!({ "messages": messages, "max_tokens": 9, "context_management": edits });
    let request = client().post(format!("{}/v1/messages", rig.url)).header("x-session-id", "h");
    let response = tokio::spawn(request.json(&body).send());
    loop {
        let call = rig.next_call().await;
        if is_summary(&call) {
            answer(call, &NOTES.replace("NOTES", notes));
        } else if call.job.idle {
            answer(call, "");
        } else {
            let prompt = spelling(&call);
            answer(call, "ok");
            let response = response.await.unwrap().unwrap();
            assert_eq!(response.status(), 200);
            response.text().await.unwrap();
            return prompt;
        }
    }
}

#[tokio::test]
async fn a_summary_of_an_http_conversation_does_not_outlive_its_purge() {
    for session in [Some("h"), None] {
        let mut rig = Rig::start_on(TempDir::new().unwrap(), WINDOW_TOKENS).await;
        assert!(prompt_with(&mut rig, "SECRET").await.contains("SECRET"));
        assert!(prompt_with(&mut rig, "UNUSED").await.contains("SECRET"));
        rig.purge(session).await;
        let prompt = prompt_with(&mut rig, "AFRESH").await;
        assert!(prompt.contains("AFRESH") && !prompt.contains("SECRET"), "{prompt}");
    }
}
