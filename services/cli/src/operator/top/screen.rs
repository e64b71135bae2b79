//! What `hearth top` shows. Rates are summed node by node, so that a node that comes, goes or restarts
//! makes no spike.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use hearth_proto::v1::{GetPoolResponse, TierUsage};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{LineGauge, Paragraph, RenderDirection, Sparkline, Tabs};

use super::nodes;
use crate::operator::{evictions, pool, units};
use crate::table::one_line;

const TABS: [&str; 3] = ["Nodes", "Tenants", "Evictions"];
const KEYS: &str = "Tab: next table   ↑↓: scroll   q: quit";
/// Text on the left, and the rest of the line.
const BESIDE: [Constraint; 2] = [Constraint::Length(27), Constraint::Fill(1)];
const KEPT_SAMPLES: usize = 512;
/// The figures beside the chart are over this many.
const RECENT_SAMPLES: usize = 10;

pub struct Screen {
    endpoint: String,
    pool: GetPoolResponse,
    reported_at: Instant,
    /// Why `pool` is out of date.
    failure: Option<String>,
    /// The newest first.
    samples: VecDeque<Sample>,
    tab: usize,
    first_row: usize,
}

/// What happened between two reports.
#[derive(Default)]
struct Sample {
    seconds: f64,
    prompt_tokens: u64,
    cached_tokens: u64,
}

impl Sample {
    fn rate(&self) -> u64 {
        (self.prompt_tokens as f64 / self.seconds) as u64
    }
}

impl Screen {
    pub fn new(endpoint: String, pool: GetPoolResponse, reported_at: Instant) -> Self {
        let samples = VecDeque::new();
        Self { endpoint, pool, reported_at, failure: None, samples, tab: 0, first_row: 0 }
    }

    pub fn update(&mut self, report: anyhow::Result<GetPoolResponse>, now: Instant) {
        self.failure = report.as_ref().err().map(ToString::to_string);
        let Ok(pool) = report else { return };
        let earlier = self.pool.nodes.iter().map(|node| (&node.address, node.hits));
        let earlier: HashMap<_, _> = earlier.collect();
        let mut sample =
            Sample { seconds: (now - self.reported_at).as_secs_f64(), ..Sample::default() };
        for node in &pool.nodes {
            if let Some((hits, before)) =
                node.hits.zip(earlier.get(&node.address).copied().flatten())
            {
                sample.prompt_tokens += hits.prompt_tokens.saturating_sub(before.prompt_tokens);
                sample.cached_tokens += hits.cached_tokens().saturating_sub(before.cached_tokens());
            }
        }
        self.samples.push_front(sample);
        self.samples.truncate(KEPT_SAMPLES);
        self.pool = pool;
        self.reported_at = now;
    }

    pub fn switch(&mut self, steps: isize) {
        self.tab = (self.tab + TABS.len()).saturating_add_signed(steps) % TABS.len();
        self.first_row = 0;
    }

    pub fn scroll(&mut self, rows: isize) {
        self.first_row = self.first_row.saturating_add_signed(rows);
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let tier_rows = self.pool.tiers.len() as u16;
        let heights = [1, tier_rows, 3, 1].map(Constraint::Length);
        let [title, tiers, traffic, tabs, table] =
            Layout::vertical(heights.into_iter().chain([Constraint::Fill(1)]))
                .spacing(1)
                .areas(frame.area());
        frame.render_widget(self.title(), title);
        for (usage, area) in self.pool.tiers.iter().zip(tiers.rows()) {
            frame.render_widget(gauge(usage), area);
        }
        self.draw_traffic(frame, traffic);
        let [tabs, keys] = Layout::horizontal(BESIDE).areas(tabs);
        frame.render_widget(Line::from(KEYS).dim().right_aligned(), keys);
        frame.render_widget(Tabs::new(TABS).select(self.tab).padding("", "").divider("  "), tabs);
        self.draw_table(frame, table);
    }

    fn title(&self) -> Line<'static> {
        let state = match (&self.failure, self.pool.silent.len()) {
            (Some(failure), _) => one_line(failure).red(),
            (None, 0) => format!("nodes: {}", self.pool.nodes.len()).into(),
            (None, silent) => {
                format!("nodes: {}, silent: {silent}", self.pool.nodes.len()).yellow()
            }
        };
        Line::from_iter([
            "Hearth".bold(),
            format!("  {}  ", one_line(&self.endpoint)).into(),
            state,
        ])
    }

    fn draw_traffic(&self, frame: &mut Frame, area: Rect) {
        let mut recent = Sample::default();
        for sample in self.samples.iter().take(RECENT_SAMPLES) {
            recent.seconds += sample.seconds;
            recent.prompt_tokens += sample.prompt_tokens;
            recent.cached_tokens += sample.cached_tokens;
        }
        let figures = format!(
            "Prompt tokens/s {:>6}\nFrom the cache  {:>6}\nOver the last   {:>6}",
            units::count(recent.rate()),
            units::percent(recent.cached_tokens, recent.prompt_tokens),
            units::time(recent.seconds),
        );
        let [text, chart] = Layout::horizontal(BESIDE).areas(area);
        frame.render_widget(Paragraph::new(figures), text);
        let rates = self.samples.iter().take(chart.width.into()).map(Sample::rate);
        let line = Sparkline::default().data(rates).direction(RenderDirection::RightToLeft);
        frame.render_widget(line.cyan(), chart);
    }

    fn draw_table(&mut self, frame: &mut Frame, area: Rect) {
        let table = match self.tab {
            0 => nodes::table(&self.pool),
            1 => pool::by_tenant(&self.pool),
            _ => evictions::table(&self.pool.evictions),
        };
        let lines = table.lines(area.width.into());
        self.first_row = self.first_row.min(lines.len().saturating_sub(area.height.into()));
        let mut lines = lines.into_iter().map(Line::from);
        let header = lines.next().map(Stylize::bold);
        let shown: Vec<_> = header.into_iter().chain(lines.skip(self.first_row)).collect();
        frame.render_widget(Paragraph::new(shown), area);
    }
}

fn gauge(usage: &TierUsage) -> LineGauge<'static> {
    let TierUsage { used_bytes, capacity_bytes, .. } = *usage;
    let (used, capacity) = (units::bytes(used_bytes), units::bytes(capacity_bytes));
    let share = units::percent(used_bytes, capacity_bytes);
    LineGauge::default()
        .label(format!("{:<4} {used:>8} of {capacity:>8} {share:>6} ", usage.tier().name()))
        .ratio(units::share(used_bytes, capacity_bytes).unwrap_or(0.0).min(1.0))
        .filled_symbol("█")
        .unfilled_symbol("·")
        .filled_style(Style::new().fg(Color::Cyan))
}

#[cfg(test)]
mod tests {
    use hearth_proto::v1::NodeUsage;
    use std::time::Duration;

    use hearth_proto::v1::{Hits, Tier};
    use ratatui::{Terminal, backend::TestBackend};

    use super::*;

    /// Each node is an address and its prompt tokens, half of which hit.
    fn report(nodes: &[(&str, u64)]) -> GetPoolResponse {
        let usage = TierUsage {
            tier: Tier::Dram.into(),
            capacity_bytes: 4,
            used_bytes: 1,
            ..Default::default()
        };
        let node = |&(address, prompt_tokens): &(&str, u64)| NodeUsage {
            address: address.to_owned(),
            hits: Some(Hits { prompt_tokens, dram_tokens: prompt_tokens / 2, ..Hits::default() }),
            ..Default::default()
        };
        GetPoolResponse {
            tiers: vec![usage],
            nodes: nodes.iter().map(node).collect(),
            ..Default::default()
        }
    }

    fn drawn(screen: &mut Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn rates_ignore_nodes_that_join_or_restart_and_any_size_is_drawn() {
        let start = Instant::now();
        let mut screen = Screen::new("here".into(), report(&[("a", 100), ("b", 9000)]), start);
        let later = report(&[("a", 500), ("b", 0), ("c\x1b[2J", 7000)]);
        screen.update(Ok(later), start + Duration::from_secs(2));
        let text = drawn(&mut screen, 80, 24);
        for words in ["tokens/s    200", "cache   50.0%", "25.0%", r"c\u{1b}[2J"] {
            assert!(text.contains(words), "no {words:?} in\n{text}");
        }
        for (width, height) in [(1, 1), (2, 30), (20, 5), (30, 14)] {
            screen.switch(-1);
            screen.scroll(100);
            drawn(&mut screen, width, height);
        }
    }
}
