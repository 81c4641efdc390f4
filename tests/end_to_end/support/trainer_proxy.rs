//! A proxy between an agent and its real trainers, so that a test can act at an exact point of a step.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use coord_proto::worker::{Command, Report, command, report};
use prost::Message;

use super::{Cluster, Daemon};

pub enum ProxyEvent<'a> {
    Command(&'a mut command::Body),
    /// The previous command has been written to the trainer's standard input.
    Delivered,
    Report(&'a mut report::Body),
}

/// Gets the trainer's process id and an event. Messages in that direction wait until it returns.
type Hook = Arc<dyn Fn(u32, ProxyEvent) + Send + Sync>;

#[derive(Clone, Default)]
pub struct TrainerProxy(Arc<Mutex<Option<Hook>>>);

impl TrainerProxy {
    pub fn agent(&self, cluster: &Cluster, name: &str, options: &str) -> Daemon {
        Daemon::agent(&mut self.agent_command(cluster, name, options))
    }

    /// `WHILE_SERVING` may hold `NAME=VALUE` for a variable that the self-test must not see.
    pub fn agent_command(&self, cluster: &Cluster, name: &str, options: &str) -> std::process::Command {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        // The agent's pipes stay open as descriptors 5 and 6, where the proxy opens them through /proc.
        let script = format!(
            "[[ $* == *serve* ]] && export PATH ${{WHILE_SERVING-}} && exec 5<&0 6>&1 0<>/dev/tcp/127.0.0.1/{} 1>&0 && printf %10d $$",
            listener.local_addr().unwrap().port()
        );
        let proxy = self.clone();
        thread::spawn(move || listener.incoming().for_each(|socket| proxy.relay(socket.unwrap())));
        let mut command = cluster.agent_command(name, options);
        command.env("COORD_TRAINER", cluster.dir.wrapped_trainer(&script));
        command
    }

    pub fn set_hook(&self, hook: impl Fn(u32, ProxyEvent) + Send + Sync + 'static) {
        *self.0.lock().unwrap() = Some(Arc::new(hook));
    }

    fn call_hook(&self, trainer: u32, event: ProxyEvent) {
        let hook = self.0.lock().unwrap().clone();
        hook.inspect(|hook| hook(trainer, event));
    }

    fn relay(&self, mut socket: TcpStream) {
        let mut id = [0; 10];
        socket.set_nodelay(true).unwrap();
        socket.read_exact(&mut id).unwrap();
        let trainer: u32 = String::from_utf8_lossy(&id).trim().parse().unwrap();
        let Ok(mut commands) = File::open(format!("/proc/{trainer}/fd/5")) else { return };
        let Ok(mut reports) = OpenOptions::new().write(true).open(format!("/proc/{trainer}/fd/6")) else {
            return;
        };

        let (proxy, mut to_trainer) = (self.clone(), socket.try_clone().unwrap());
        thread::spawn(move || {
            while let Some(mut command) = read::<Command>(&mut commands) {
                proxy.call_hook(trainer, ProxyEvent::Command(command.body.as_mut().unwrap()));
                write(&mut to_trainer, &command);
                proxy.call_hook(trainer, ProxyEvent::Delivered);
            }
            let _ = to_trainer.shutdown(Shutdown::Write);
        });
        let proxy = self.clone();
        thread::spawn(move || {
            while let Some(mut report) = read::<Report>(&mut socket) {
                proxy.call_hook(trainer, ProxyEvent::Report(report.body.as_mut().unwrap()));
                write(&mut reports, &report);
            }
        });
    }
}

fn read<M: Message + Default>(from: &mut impl Read) -> Option<M> {
    let mut length = [0; 4];
    from.read_exact(&mut length).ok()?;
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    from.read_exact(&mut bytes).ok()?;
    Some(M::decode(&bytes[..]).unwrap())
}

/// Ignores errors, since the reader may have been killed.
fn write(to: &mut impl Write, message: &impl Message) {
    let _ =
        to.write_all(&[&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat());
}
