//! Decides how much of a prompt tenants may share.
//!
//! A block is global only if it and all before it are, token for token, the start of a prompt that
//! the operator registered. So nothing that a client sends or claims can make its own text global.

use std::sync::{Arc, Mutex, PoisonError};

use hearth_kvstore::BLOCK_TOKENS;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Conversation, Latches, Message, Place, Prompt, RenderError, Renderer, Role, Section, Token,
    Tool,
};

/// Enough for each setting of the thinking switch, on today's date and on those of older sessions.
const LATCHES_KEPT: usize = 12;

/// How widely a prompt's blocks may be reused, narrowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    /// No other request may reuse them.
    None,
    /// The tenant's other requests may reuse them.
    Tenant,
    /// By every tenant, as far as the prompt is a registered prefix. This is no claim at all.
    #[default]
    Global,
}

/// One `[[global_prefix]]` table of the configuration: an opening that holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Table")]
pub struct GlobalPrefix {
    /// The static start of the system prompt.
    pub system: String,
    /// The tools that go with it.
    pub tools: Vec<Tool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    system: String,
    #[serde(default)]
    tools: Vec<ToolTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ToolTable {
    name: String,
    #[serde(default)]
    description: String,
    /// JSON text, because a TOML table would lose the order of its keys.
    #[serde(default, deserialize_with = "json_text")]
    schema: Value,
}

fn json_text<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    serde_json::from_str(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl From<Table> for GlobalPrefix {
    fn from(table: Table) -> Self {
        let tool = |ToolTable { name, description, schema }| Tool {
            name,
            description,
            schema,
            strict: false,
        };
        Self { system: table.system, tools: table.tools.into_iter().map(tool).collect() }
    }
}

type Rendered = Arc<Vec<Vec<Token>>>;

/// The operator's prefixes, as one model reads them.
pub struct GlobalPrefixes {
    renderer: Arc<Renderer>,
    prefixes: Vec<GlobalPrefix>,
    /// Newest first. A template may write its date into the prefix.
    rendered: Mutex<Vec<(Latches, Rendered)>>,
}

impl GlobalPrefixes {
    /// Fails if the template refuses one of them.
    pub fn new(renderer: Arc<Renderer>, prefixes: Vec<GlobalPrefix>) -> Result<Self, RenderError> {
        let this = Self { renderer, prefixes, rendered: Mutex::default() };
        this.render(Latches::default())?;
        Ok(this)
    }

    /// How many of the prompt's first blocks all tenants share. MCP tools are a user's own, so with
    /// one among the session's `first_tools` there are none.
    pub fn global_blocks(&self, claim: Sharing, first_tools: &[Tool], prompt: &Prompt) -> usize {
        let has_mcp = first_tools.iter().any(|tool| tool.name.starts_with("mcp__"));
        if claim < Sharing::Global || has_mcp || self.prefixes.is_empty() {
            return 0;
        }
        let shared = |prefix: &Vec<Token>| {
            prefix.iter().zip(&prompt.tokens).take_while(|(ours, theirs)| ours == theirs).count()
        };
        self.tokens(prompt.seam.latches()).iter().map(shared).max().unwrap_or(0) / BLOCK_TOKENS
    }

    fn tokens(&self, latches: Latches) -> Rendered {
        let mut rendered = self.rendered.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, tokens)) = rendered.iter().find(|(known, _)| *known == latches) {
            return Arc::clone(tokens);
        }
        let tokens = Arc::new(self.render(latches).unwrap_or_default());
        rendered.insert(0, (latches, Arc::clone(&tokens)));
        rendered.truncate(LATCHES_KEPT);
        tokens
    }

    fn render(&self, latches: Latches) -> Result<Vec<Vec<Token>>, RenderError> {
        let render = |(prefix, is_static): (&GlobalPrefix, bool)| {
            let section = Section { text: prefix.system.clone(), is_static, name: String::new() };
            let messages = vec![Message::new(Role::User, "?")];
            let tools = prefix.tools.clone();
            let conversation = Conversation { system: vec![section], tools, messages, latches };
            let Prompt { mut tokens, spans, .. } = self.renderer.render(&conversation)?;
            let opening = spans.iter().take_while(|span| span.place != Place::Message(0));
            tokens.truncate(opening.last().map_or(0, |span| span.end));
            Ok(tokens)
        };
        // Text that a client has not marked as static may follow the tools.
        let forms = self.prefixes.iter().flat_map(|prefix| [(prefix, true), (prefix, false)]);
        forms.map(render).collect()
    }
}
