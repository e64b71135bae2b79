//! Anthropic's `context_management` and `compaction`, as clients write them.

use hearth_context::compaction::{Edit, ToolUses, Trigger};
use serde::Deserialize;

use crate::http::context::{Asked, Summary, When};

const DEFAULT_KEPT_USES: usize = 3;
const DEFAULT_KEPT_THINKING_TURNS: usize = 1;
/// Each is tried at every turn of a history, for each result in it.
const MAX_EDITS: usize = 8;
const MAX_NAMES: usize = 1024;

#[derive(Deserialize)]
#[serde(expecting = "a `context_management` object")]
pub struct Management {
    edits: Option<Vec<Declared>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Compaction {
    Summarize { instructions: Option<String> },
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Declared {
    #[serde(rename = "clear_thinking_20251015")]
    Thinking { keep: Option<KeptThinking> },
    #[serde(rename = "clear_tool_uses_20250919")]
    ToolUses {
        trigger: Option<Amount>,
        keep: Option<Uses>,
        clear_at_least: Option<Tokens>,
        exclude_tools: Option<Vec<String>>,
        clear_tool_inputs: Option<Inputs>,
    },
    #[serde(rename = "compact_20260112")]
    Compact {
        trigger: Option<Tokens>,
        instructions: Option<String>,
        pause_after_compaction: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
enum Amount {
    InputTokens(usize),
    ToolUses(usize),
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
enum Tokens {
    InputTokens(usize),
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
enum Uses {
    ToolUses(usize),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`keep` must be \"all\" or a number of `thinking_turns` above 0")]
enum KeptThinking {
    Word(All),
    Object(Turns),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum All {
    All,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
enum Turns {
    All,
    ThinkingTurns(std::num::NonZeroUsize),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`clear_tool_inputs` must be a boolean or a list of names")]
enum Inputs {
    All(bool),
    Named(Vec<String>),
}

pub fn read(
    management: Option<Management>,
    compaction: Option<Compaction>,
) -> Result<Asked, String> {
    let mut asked = Asked::default();
    if let Some(Compaction::Summarize { instructions }) = compaction {
        if management.is_some() {
            return Err("`compaction` cannot go with `context_management`".to_owned());
        }
        asked.summary = Some(Summary::now(instructions));
    }
    let edits = management.and_then(|management| management.edits).unwrap_or_default();
    if edits.len() > MAX_EDITS {
        return Err(format!("`context_management` may have at most {MAX_EDITS} edits"));
    }
    for (index, edit) in edits.into_iter().enumerate() {
        let added = edit.add_to(&mut asked, index == 0);
        added.map_err(|cause| format!("`context_management.edits[{index}]`: {cause}"))?;
    }
    Ok(asked)
}

impl Declared {
    fn add_to(self, asked: &mut Asked, is_first: bool) -> Result<(), String> {
        match self {
            Self::Thinking { .. } if !is_first => {
                return Err("`clear_thinking_20251015` must be the first edit".to_owned());
            }
            Self::Thinking { keep } => asked.edits.extend(match keep {
                Some(KeptThinking::Word(All::All) | KeptThinking::Object(Turns::All)) => None,
                Some(KeptThinking::Object(Turns::ThinkingTurns(turns))) => {
                    Some(Edit::Thinking { kept_turns: turns.get() })
                }
                None => Some(Edit::Thinking { kept_turns: DEFAULT_KEPT_THINKING_TURNS }),
            }),
            Self::ToolUses { trigger, keep, clear_at_least, exclude_tools, clear_tool_inputs } => {
                let rule = ToolUses {
                    trigger: trigger.map(|amount| match amount {
                        Amount::InputTokens(tokens) => Trigger::Tokens(tokens),
                        Amount::ToolUses(uses) => Trigger::Uses(uses),
                    }),
                    kept: keep.map_or(DEFAULT_KEPT_USES, |Uses::ToolUses(uses)| uses),
                    least_tokens: clear_at_least.map_or(0, Tokens::count),
                    excluded: exclude_tools.unwrap_or_default(),
                    with_inputs: match clear_tool_inputs {
                        Some(Inputs::All(true)) => None,
                        Some(Inputs::Named(tools)) => Some(tools),
                        Some(Inputs::All(false)) | None => Some(Vec::new()),
                    },
                };
                if rule.excluded.len().max(rule.with_inputs.as_ref().map_or(0, Vec::len))
                    > MAX_NAMES
                {
                    return Err(format!("a list may name at most {MAX_NAMES} tools"));
                }
                asked.edits.push(Edit::ToolUses(rule));
            }
            Self::Compact { .. } if asked.summary.is_some() => {
                return Err("`compact_20260112` may be given only once".to_owned());
            }
            Self::Compact { trigger, instructions, pause_after_compaction } => {
                let when = When::Triggered(trigger.map(Tokens::count));
                let pauses = pause_after_compaction == Some(true);
                asked.summary = Some(Summary { when, instructions, pauses });
            }
        }
        Ok(())
    }
}

impl Tokens {
    fn count(self) -> usize {
        let Self::InputTokens(count) = self;
        count
    }
}
