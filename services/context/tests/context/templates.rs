//! The real chat templates, downloaded once, on a small tokenizer with each family's added tokens.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use hearth_context::{
    Conversation, Message, ModelFiles, Part, Renderer, Role, Section, Token, Tool, ToolCall,
    ToolFormat, ToolResult,
};
use serde_json::{Value, json};

use crate::model::{Family, VOCABULARY, files};

pub const SMOLLM2: &str = "SmolLM2";
pub const QWEN2: &str = "Qwen-Qwen2.5-7B-Instruct";
pub const QWEN3: &str = "Qwen-Qwen3-0.6B";
pub const CODER: &str = "Qwen3-Coder";
pub const LLAMA_3_1: &str = "meta-llama-Llama-3.1-8B-Instruct";
pub const LLAMA_3_2: &str = "meta-llama-Llama-3.2-3B-Instruct";
pub const SUPPORTED: [&str; 6] = [SMOLLM2, QWEN2, QWEN3, CODER, LLAMA_3_1, LLAMA_3_2];

const SPECIAL: [&str; 6] = [
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
];
/// Tokens that Qwen's tokenizers add without calling them special.
const MARKERS: [&str; 6] =
    ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"];

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("chat-templates");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/parity/fetch_templates.sh");
    let status = Command::new(script).arg(&folder).status().expect("a shell");
    assert!(status.success(), "the chat templates could not be downloaded");
    folder
});

pub fn real(name: &str) -> Renderer {
    let read = |file: String| std::fs::read_to_string(FOLDER.join(file)).expect("a template");
    let source = if name == SMOLLM2 {
        let config: Value = serde_json::from_str(&read(format!("{name}.json"))).expect("JSON");
        config["chat_template"].as_str().expect("a template").to_owned()
    } else {
        read(format!("{name}.jinja"))
    };
    let mut files = files(Family::ByteLevel, "");
    let mut tokenizer: Value = serde_json::from_str(&files.tokenizer_json).expect("JSON");
    let markers = if name.starts_with("Qwen") { &MARKERS[..] } else { &[] };
    for (id, spelling) in (VOCABULARY..).zip(SPECIAL.iter().chain(markers)) {
        let added = tokenizer["added_tokens"].as_array_mut().expect("a list");
        let mut token = added[0].clone();
        token["id"] = id.into();
        token["content"] = json!(spelling);
        token["special"] = SPECIAL.contains(spelling).into();
        added.push(token);
    }
    let eos = if name.contains("Llama") { "<|eot_id|>" } else { "<|im_end|>" };
    let config = json!({ "chat_template": source, "bos_token": SPECIAL[2], "eos_token": eos });
    files = ModelFiles {
        tokenizer_json: tokenizer.to_string(),
        tokenizer_config_json: config.to_string(),
        ..files
    };
    Renderer::new(&files).expect("a valid model")
}

pub fn is_added(token: &Token) -> bool {
    *token >= VOCABULARY
}

pub fn spell(renderer: &Renderer, tokens: &[Token]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&id| renderer.token_bytes(id)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn ids(renderer: &Renderer, conversation: &Conversation) -> Vec<Token> {
    renderer.render(conversation).expect("a prompt").tokens
}

pub fn shown(renderer: &Renderer, conversation: &Conversation) -> String {
    spell(renderer, &ids(renderer, conversation))
}

pub fn user(text: &str) -> Message {
    Message::new(Role::User, text)
}

pub fn section(text: &str, is_static: bool) -> Section {
    Section { name: "section".into(), text: text.into(), is_static }
}

pub fn tool(name: &str) -> Tool {
    let schema = json!({ "type": "object", "properties": { "path": { "type": "string" } } });
    Tool { name: name.into(), description: format!("about {name}"), schema, strict: false }
}

pub fn call(name: &str, arguments: Value) -> Part {
    Part::Call(ToolCall { id: "call_1".into(), name: name.into(), arguments })
}

pub fn result(text: &str) -> Part {
    Part::Result(ToolResult { call_id: "call_1".into(), text: text.into(), is_error: false })
}

#[test]
fn each_template_is_known_by_what_it_does() {
    use ToolFormat::*;
    let formats = [Plain, Hermes, Hermes, Qwen3Coder, Llama3, Llama3];
    for (name, format) in SUPPORTED.into_iter().zip(formats) {
        let renderer = real(name);
        assert_eq!(renderer.tool_format(), format, "{name}");
        assert_eq!(renderer.thinks(), name == QWEN3, "{name}");
        assert_eq!(renderer.uses_date(), name == LLAMA_3_2, "{name}");
        assert!(renderer.is_incremental(), "{name}");
    }
    assert!(!real(QWEN3).starts_in_thinking(Default::default()));
    let (thinker, mut tokens) = (real("Qwen3.5-4B"), Vec::new());
    assert!(thinker.starts_in_thinking(Default::default()));
    thinker.prefill(&mut tokens, "{", Default::default()).unwrap();
    assert_eq!(spell(&thinker, &tokens), "</think>\n\n{");
}
